"""Recognises the modules that are built-in layers, and recovers their constructors' arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mlower.exporter.literals import computed_dtype

BUILT_IN = """
    Linear Bilinear Embedding Identity Flatten Unflatten Upsample PixelShuffle PixelUnshuffle
    Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d
    MaxPool1d MaxPool2d MaxPool3d AvgPool1d AvgPool2d AvgPool3d
    AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool1d AdaptiveMaxPool2d
    BatchNorm1d BatchNorm2d BatchNorm3d InstanceNorm1d InstanceNorm2d InstanceNorm3d
    LayerNorm GroupNorm RMSNorm Dropout Dropout1d Dropout2d Dropout3d AlphaDropout
    RNN LSTM GRU RNNCell LSTMCell GRUCell
    MultiheadAttention TransformerEncoderLayer TransformerDecoderLayer
    CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax Mish
    PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmin Softplus Softshrink Softsign Tanh
    Tanhshrink Threshold
"""
CLASSES = {getattr(nn, name) for name in BUILT_IN.split()}

# These constructors take `*args`.
RECURRENT = {"input_size": ..., "hidden_size": ..., "num_layers": 1, "bias": True}
RECURRENT |= {"batch_first": False, "dropout": 0.0, "bidirectional": False}
DEFAULTS: dict[type, dict[str, Any]] = {
    nn.RNN: RECURRENT | {"nonlinearity": "tanh"},
    nn.LSTM: RECURRENT | {"proj_size": 0},
    nn.GRU: RECURRENT,
    nn.Identity: {},
}

# The arguments that a layer does not keep under their own names.
Readers = dict[str, Callable[[Any], Any]]
TRANSFORMER: Readers = {
    "d_model": lambda layer: layer.self_attn.embed_dim,
    "nhead": lambda layer: layer.self_attn.num_heads,
    "dim_feedforward": lambda layer: layer.linear1.out_features,
    "dropout": lambda layer: layer.dropout.p,
    "activation": lambda layer: {F.relu: "relu", F.gelu: "gelu"}[layer.activation],
    "layer_norm_eps": lambda layer: layer.norm1.eps,
    "batch_first": lambda layer: layer.self_attn.batch_first,
    "bias": lambda layer: layer.linear1.bias,
}
READERS: dict[type, Readers] = {
    nn.TransformerEncoderLayer: TRANSFORMER,
    nn.TransformerDecoderLayer: TRANSFORMER,
    nn.MultiheadAttention: {
        "bias": lambda layer: layer.in_proj_bias,
        "add_bias_kv": lambda layer: layer.bias_k is not None,
        "kdim": lambda layer: None if layer.kdim == layer.embed_dim else layer.kdim,
        "vdim": lambda layer: None if layer.vdim == layer.embed_dim else layer.vdim,
    },
}

# Where one number stands for the same on every axis.
PER_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_padding", "normalized_shape")


def layer_class(module: nn.Module) -> type:
    is_projection = type(module) is nn.modules.linear.NonDynamicallyQuantizableLinear
    return nn.Linear if is_projection else type(module)


def constructor_defaults(cls: type) -> dict[str, Any]:
    if cls in DEFAULTS:
        return DEFAULTS[cls]
    parameters = inspect.signature(cls).parameters.values()
    return {
        each.name: each.default
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and each.name not in ("device", "dtype")
        and not each.name.startswith("_")
    }


def read_argument(module: nn.Module, name: str) -> Any:
    reader = READERS.get(type(module), {}).get(name)
    value = reader(module) if reader else getattr(module, name)
    if name == "bias" and not isinstance(value, bool):
        return value is not None
    if name in PER_AXIS and isinstance(value, tuple | list) and len(set(value)) == 1:
        return value if name == "normalized_shape" and len(value) > 1 else value[0]
    return value


def read_arguments(module: nn.Module) -> dict[str, Any]:
    defaults = constructor_defaults(layer_class(module))
    arguments = {name: read_argument(module, name) for name in defaults}
    return {name: value for name, value in arguments.items() if value != defaults[name]}


def is_altered(layer: nn.Module) -> bool:
    """Whether a part of it has a forward or hooks of its own. Its own hooks run in its caller."""
    calls = nn.modules.module
    has_global_hooks = bool(calls._global_forward_hooks or calls._global_forward_pre_hooks)
    return any("forward" in vars(part) for part in layer.modules()) or any(
        has_global_hooks or part._forward_hooks or part._forward_pre_hooks
        for part in layer.modules()
        if part is not layer
    )


def depends_on_mode(part: nn.Module) -> bool:
    rates = [vars(part).get(name) for name in ("p", "dropout", "track_running_stats")]
    return isinstance(part, nn.RReLU) or any(rates)


def outline(module: nn.Module) -> list[Any]:
    layers = [(name, layer_class(m), read_arguments(m)) for name, m in module.named_modules()]
    return [layers, {name: tensor.shape for name, tensor in module.state_dict().items()}]


def built_in_arguments(module: nn.Module) -> dict[str, Any] | None:
    """The arguments that make this very layer again, or None if no built-in layer is like it."""
    if any(layer_class(part) not in CLASSES for part in module.modules()) or is_altered(module):
        return None
    if len({(each.requires_grad, computed_dtype(each)) for each in module.parameters()}) > 1:
        return None
    try:
        arguments = read_arguments(module)
        with torch.device("meta"):
            rebuilt = layer_class(module)(**arguments)
        return arguments if outline(rebuilt) == outline(module) else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
