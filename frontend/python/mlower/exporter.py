"""`export`: from a model to its tree, two traces, their steps, forwards, and the files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mlower.errors import ExportError
from mlower.files import write_files
from mlower.forwards import write_forwards
from mlower.literals import BATCH, dtype_name, size_expression
from mlower.modules import Json, ModuleWriter
from mlower.optimizers import write_optimizer
from mlower.statements import RESERVED, Origins
from mlower.steps import read_flow, tree_values
from mlower.trace import Trace, Tracer, first_axes, output_rows
from mlower.tree import Kind, Place, is_name, read_tree


def write_port(example: torch.Tensor, rows: Mapping[int, Any]) -> Json:
    """`rows` has the expressions for those sizes of a first axis that follow the batch size."""
    port: Json = {"shape": [rows.get(size, size) for size in example.shape[:1]]}
    port["shape"] += example.shape[1:]
    if example.dtype != torch.float32:
        port["dtype"] = dtype_name(example.dtype)
    if example.dtype in (torch.int64, torch.int32, torch.uint8) and example.numel():
        port["range"] = [max(int(example.min()), 0), max(int(example.max()), 0) + 1]
    return port


def write_modules(
    root: Place, names: Sequence[str], traces: Sequence[Trace], origins: Origins
) -> Json:
    parameters = root.named("parameters")
    has_ties = len(set(map(id, parameters.values()))) < len(parameters)
    if has_ties or not traces[0].returns_as_is:
        root.kind = Kind.OWN
    forwards, used = {}, set()
    if root.kind is not Kind.BUILT_IN:
        tree = tree_values(root)
        flows = [read_flow(trace, tree, names) for trace in traces]
        forwards = write_forwards(root, flows, tree, origins)
        values = [v for flow in flows for step in flow.steps for v in step.inputs]
        used = {
            path for value in values + flows[0].outputs + flows[1].outputs for path in value.paths
        }
        used |= {call.place.path for flow in flows for step in flow.steps for call in step.calls}
    writer = ModuleWriter(forwards, used, traces[0].in_evaluation)
    model = writer.layer(root)
    return ({"modules": writer.modules} if writer.modules else {}) | {"model": model}


def check_examples(inputs: Mapping[str, Any], targets: Mapping[str, Any]) -> None:
    for name, example in {**inputs, **targets}.items():
        if not torch.is_tensor(example):
            raise ExportError(f"the example of `{name}` is {type(example).__name__}, not a tensor")
        if not is_name(name) or name in RESERVED or name != name.strip("_"):
            raise ExportError(f"`{name}` cannot be the name of an input or a target")


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    inputs: Mapping[str, torch.Tensor],
    outputs: Sequence[str] | None = None,
    targets: Mapping[str, torch.Tensor] | None = None,
    loss: str | Sequence[str] | None = None,
    metrics: Mapping[str, str] | None = None,
    optimizers: Sequence[torch.optim.Optimizer] = (),
) -> None:
    """
    Writes the description to `path`, and the weights beside it with the suffix `.safetensors`.

    `inputs` and `targets` are examples, for their shapes and types. `outputs` names what forward
    returns, or picks by key from a dictionary. `loss` and `metrics` are written as they are given.
    The model is left as it was. If it cannot be described, this raises `ExportError`.
    """
    targets = targets or {}
    check_examples(inputs, targets)
    root = read_tree(model)
    weights = root.named("parameters", "buffers")
    for tensor in weights.values():
        dtype_name(tensor.dtype)
    trainable = {k: v for k, v in root.named("parameters").items() if v.requires_grad}
    written = [write_optimizer(optimizer, trainable) for optimizer in optimizers]

    traces = Tracer(root, inputs, outputs, needs_gradients=loss is not None).both_modes()
    if traces[0].outputs != traces[1].outputs:
        raise ExportError("forward returns other values in training; pick some with `outputs`")
    follows_batch = dict(zip(inputs, first_axes(traces[0]), strict=True))
    batch = next((len(inputs[name]) for name in inputs if follows_batch[name]), None)
    rows = {count: size_expression(size) for count, size in output_rows(traces[0]).items()}
    rows |= {batch: BATCH} if batch else {}

    origins: Origins = {}
    description: Json = {"mlower": 1} | ({"consts": {BATCH: batch}} if batch else {})
    description |= write_modules(root, list(inputs), traces, origins)
    description["inputs"] = {
        k: write_port(v, rows if follows_batch[k] else {}) for k, v in inputs.items()
    }
    description["outputs"] = traces[0].outputs
    training = {
        "targets": {k: write_port(v, rows) for k, v in targets.items()},
        "loss": loss if loss is None or isinstance(loss, str) else list(loss),
        "metrics": dict(metrics or {}),
        "optimizers": [optimizer for optimizer in written if optimizer],
    }
    write_files(Path(path), description, {k: v for k, v in training.items() if v}, weights, origins)
