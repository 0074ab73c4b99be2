"""Spells ATen operations as PyTorch's users write them. Most follow from their schemas."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from mlower.errors import ExportError
from mlower.exporter.graph import storage_of

# What a description has no use for. Devices are left to inference.
DROPPED = {"device", "layout", "pin_memory", "non_blocking", "implicit", "sparse_grad"}
DROPPED |= {"cudnn_enable", "cudnn_enabled", "path"}
# Written even at their defaults, so that training and evaluation read alike.
ALWAYS_WRITTEN = {"dropout_p"}
# `from` is a keyword of Python, so these go by position.
BOUNDS = {"from", "to"}

OPERATORS = {
    "add": "{} + {}", "sub": "{} - {}", "rsub": "{1} - {0}", "mul": "{} * {}", "div": "{} / {}",
    "floor_divide": "{} // {}", "remainder": "{} % {}", "pow": "{} ** {}", "matmul": "{} @ {}",
    "eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}",
    "ge": "{} >= {}", "__and__": "{} & {}", "__or__": "{} | {}", "__xor__": "{} ^ {}",
    "__lshift__": "{} << {}", "__rshift__": "{} >> {}", "neg": "-{}", "bitwise_not": "~{}",
    "numpy_T": "{}.T", "mT": "{}.mT", "mH": "{}.mH", "matrix_H": "{}.mH",
    "real": "{}.real", "imag": "{}.imag",
}  # fmt: skip

RENAMED = {
    "_unsafe_view": "reshape", "_conj": "conj", "log_sigmoid": "logsigmoid", "im2col": "F.unfold",
    "col2im": "F.fold", "cross_entropy_loss": "cross_entropy", "nll_loss_nd": "nll_loss",
    "__iand__": "bitwise_and_", "__ior__": "bitwise_or_", "__ixor__": "bitwise_xor_",
    "unsafe_split": "split", "unsafe_chunk": "chunk", "split_with_sizes": "split",
    "_is_all_true": "all", "_is_any_true": "any", "_sparse_mm": "mm",
}  # fmt: skip

# Methods too, but they read better as functions.
FUNCTIONS = {"addmm", "baddbmm", "bmm", "maximum", "minimum", "atan2", "outer", "where"}
ACTIVATIONS = {"relu", "softmax", "log_softmax", "prelu", "hardshrink"}
TAKE_SIZES_ONE_BY_ONE = {"view", "reshape", "expand", "permute", "repeat", "einsum"}
INTERPOLATIONS = {
    "upsample_nearest": "nearest", "_upsample_nearest_exact": "nearest-exact",
    "upsample_linear": "linear", "upsample_bilinear": "bilinear", "upsample_bicubic": "bicubic",
    "upsample_trilinear": "trilinear",
}  # fmt: skip
NO_END = 2**63 - 1


class Operation:
    """A node, with its arguments by name. `write` turns any of them into source text."""

    def __init__(self, node: Any, write: Callable[[Any], str]) -> None:
        self.node, self.write = node, write
        self.schema = node.target._schema
        self.name = self.schema.name.removeprefix("aten::")
        names = [argument.name for argument in self.schema.arguments]
        self.given = {a.name: a.default_value for a in self.schema.arguments}
        self.given |= dict(zip(names, node.args, strict=False)) | node.kwargs

    def __getitem__(self, name: str) -> str:
        return self.write(self.given[name])

    def example(self, name: str) -> Any:
        return self.given[name].meta["val"]

    def call(self, function: str, *positional: str, **keywords: str) -> str:
        """Takes the names of arguments, and leaves out the keywords that are None."""
        words = [self[name] for name in positional]
        words += [
            f"{k}={self[name]}" for k, name in keywords.items() if self.given[name] is not None
        ]
        return f"{function}({', '.join(words)})"

    def is_written(self, argument: Any) -> bool:
        value = self.given[argument.name]
        if argument.name in DROPPED or value is torch.preserve_format:
            return False
        if not argument.has_default_value() or argument.name in ALWAYS_WRITTEN | BOUNDS:
            return True
        return bool(value != argument.default_value) or isinstance(value, torch.fx.Node)

    def words(self) -> list[str]:
        """Arguments that have defaults go by keyword."""
        words = []
        for argument in filter(self.is_written, self.schema.arguments):
            name, value = argument.name, self.given[argument.name]
            if name == "reduction" and isinstance(value, int):
                value = ("none", "mean", "sum")[value]
            if (argument.has_default_value() or argument.kwarg_only) and name not in BOUNDS:
                words.append(f"{name}={self.write(value)}")
            elif self.name in TAKE_SIZES_ONE_BY_ONE and isinstance(value, list) and value:
                words += map(self.write, value)
            else:
                words.append(self.write(value))
        return words


def subscript(operation: Operation, item: str) -> str:
    axis = operation.given["dim"] % operation.example("self").dim()
    is_last = axis > 1 and axis == operation.example("self").dim() - 1
    return f"{operation['self']}[{'..., ' if is_last else ':, ' * axis}{item}]"


def spell_slice(operation: Operation) -> str:
    bounds = zip(("start", "end", "step"), (0, NO_END, 1), strict=True)
    parts = ["" if operation.given[k] in (None, usual) else operation[k] for k, usual in bounds]
    return subscript(operation, ":".join(parts)) if any(parts) else operation["self"]


def spell_index(operation: Operation) -> str:
    items = [":" if i is None else operation.write(i) for i in operation.given["indices"]]
    return f"{operation['self']}[{', '.join(items)}]"


def spell_index_put(operation: Operation) -> str:
    if operation.given["accumulate"]:
        return spell_from_schema(operation)
    return f"{spell_index(operation)} = {operation['values']}"


def spell_conversion(operation: Operation) -> str:
    dtype, source = operation.node.meta["val"].dtype, operation["self"]
    if dtype != operation.example("self").dtype:
        return f"{source}.to({operation.write(dtype)})"
    return f"{source}.clone()" if operation.given.get("copy", True) else source


def spell_dropout(operation: Operation) -> str:
    function = operation.name.rstrip("_")
    if function == "feature_dropout":
        function = f"dropout{operation.example(first_name(operation)).dim() - 2}d"
    text = operation.call(f"F.{function}", first_name(operation), "p", "train")
    return f"{text[:-1]}, inplace=True)" if operation.name.endswith("_") else text


def spell_embedding(operation: Operation) -> str:
    if operation.given["scale_grad_by_freq"]:
        raise ExportError("mlower does not have `scale_grad_by_freq`")
    padding = {"padding_idx": "padding_idx"} if operation.given["padding_idx"] >= 0 else {}
    return operation.call("F.embedding", "indices", "weight", **padding)


def spell_normalization(operation: Operation) -> str:
    mode = "training" if operation.name == "batch_norm" else "use_input_stats"
    names = ("input", "running_mean", "running_var", "weight", "bias", mode, "momentum", "eps")
    return operation.call(f"F.{operation.name}", *names)


def spell_interpolation(operation: Operation) -> str:
    keywords = {"size": "output_size", "scale_factor": "scale_factors"}
    if "align_corners" in operation.given:
        keywords["align_corners"] = "align_corners"
    text = operation.call("F.interpolate", "input", **keywords)
    return f"{text[:-1]}, mode={INTERPOLATIONS[operation.name[:-2]]!r})"


def spell_grid_sample(operation: Operation) -> str:
    mode = ("bilinear", "nearest", "bicubic")[operation.given["interpolation_mode"]]
    padding = ("zeros", "border", "reflection")[operation.given["padding_mode"]]
    text = operation.call("F.grid_sample", "input", "grid", align_corners="align_corners")
    return f"{text[:-1]}, mode={mode!r}, padding_mode={padding!r})"


def spell_weight_norm(operation: Operation) -> str:
    rank, kept = operation.example("v").dim(), operation.given["dim"]
    axes = [axis for axis in range(rank) if kept == -1 or axis != kept % rank]
    norm = f"{operation['v']}.norm(dim={axes}, keepdim=True)" if axes else f"{operation['v']}.abs()"
    return f"{operation['v']} * ({operation['g']} / {norm})"


def spell_pooling_with_indices(operation: Operation) -> str:
    name = operation.name.removesuffix("_with_indices")
    return f"F.{name}({', '.join(operation.words())}, return_indices=True)"


def spell_tensordot(operation: Operation) -> str:
    dims = f"({operation['dims_self']}, {operation['dims_other']})"
    return f"torch.tensordot({operation['self']}, {operation['other']}, {dims})"


def spell_stft(operation: Operation) -> str:
    """`torch.stft` has already padded the signal, if it is to be centered."""
    centering = [] if "center" in operation.given else ["center=False"]
    return f"torch.stft({', '.join(operation.words() + centering)})"


def spell_grouped_matmul(operation: Operation) -> str:
    rows, weight = (each.name for each in operation.schema.arguments[:2])
    ranks = (operation.example(rows).dim(), operation.example(weight).dim())
    if ranks != (2, 3) or operation.given.get("bias") is not None:
        raise ExportError("mlower has a grouped matmul only of rows by a stack of matrices")
    return f"F.grouped_mm({operation[rows]}, {operation[weight]}, offs={operation['offs']})"


def spell_assertion(operation: Operation) -> str:
    message = operation.given.get("assert_msg") or "an assertion of the model failed"
    return f"torch._assert_async({operation['self']}, {message!r})"


def spell_unique(operation: Operation) -> str:
    """ATen's gives all three results, whichever are asked for."""
    name = "unique_consecutive" if "consecutive" in operation.name else "unique"
    axis = f", dim={operation['dim']}" if operation.given.get("dim") is not None else ""
    return f"torch.{name}({operation['self']}, return_inverse=True, return_counts=True{axis})"


def first_name(operation: Operation) -> str:
    return str(operation.schema.arguments[0].name)


def spell_from_schema(operation: Operation) -> str:
    name, words = RENAMED.get(operation.name, operation.name), operation.words()
    if name in OPERATORS and len(words) == OPERATORS[name].count("{"):
        return OPERATORS[name].format(*words)
    family, _, rest = name.partition("_")
    is_method = hasattr(torch.Tensor, name) and first_name(operation) == "self"
    is_method &= isinstance(operation.given.get("self"), torch.fx.Node)
    if family in ("linalg", "special", "fft"):
        name = f"torch.{family}.{rest}"
    elif is_method and name not in FUNCTIONS | ACTIVATIONS:
        name = f"{words.pop(0)}.{name}"
    elif hasattr(F, name) and not name.startswith("_"):
        name = f"F.{name}"
    elif name.endswith("_") and hasattr(F, name[:-1]):
        name, words = f"F.{name[:-1]}", [*words, "inplace=True"]
    elif hasattr(torch, name) and not name.startswith("_"):
        name = f"torch.{name}"
    elif not name.startswith("F."):
        reason = f"mlower does not have the operation `{operation.node.target}`"
        raise ExportError(f"{reason}; write it with those that `mlower ops` lists")
    return f"{name}({', '.join(words)})"


SPELLERS: dict[str, Callable[[Operation], str]] = {
    "alias": lambda operation: operation["self"],
    "lift_fresh_copy": lambda operation: f"{operation['self']}.clone()",
    "slice": spell_slice,
    "select": lambda operation: subscript(operation, operation["index"]),
    "index": spell_index,
    "index_put_": spell_index_put,
    "to": spell_conversion,
    "_to_copy": spell_conversion,
    "type_as": lambda operation: spell_conversion(operation).removesuffix(".clone()"),
    "embedding": spell_embedding,
    "batch_norm": spell_normalization,
    "instance_norm": spell_normalization,
    "_weight_norm": spell_weight_norm,
    "grid_sampler": spell_grid_sample,
    "stft": spell_stft,
    "tensordot": spell_tensordot,
    "_grouped_mm": spell_grouped_matmul,
    "transformers::grouped_mm_fallback": spell_grouped_matmul,
    "_assert_async": spell_assertion,
    "_unique2": spell_unique,
    "unique_dim": spell_unique,
    "unique_consecutive": spell_unique,
    "nonzero_numpy": lambda operation: f"torch.where({operation['self']})",
}
SPELLERS |= {
    name + suffix: spell_dropout
    for name in ("dropout", "feature_dropout", "alpha_dropout")
    for suffix in ("", "_")
}
SPELLERS |= {f"max_pool{rank}d_with_indices": spell_pooling_with_indices for rank in (1, 2, 3)}
SPELLERS |= {f"adaptive_max_pool{rank}d": spell_pooling_with_indices for rank in (1, 2, 3)}
SPELLERS |= {f"{name}{rank}d": spell_interpolation for name in INTERPOLATIONS for rank in (1, 2, 3)}


def spell(node: Any, write: Callable[[Any], str], written: set[int | None]) -> str:
    """An expression, or an assignment to a subscript. `written` has the storages that change."""
    if not isinstance(node.target, torch._ops.OpOverload):
        raise ExportError(f"a description cannot hold `{node.target}`; use tensor operations")
    operation = Operation(node, write)
    if operation.name == "view" and "dtype" in operation.given:
        raise ExportError("mlower cannot view a tensor as another type")
    # Whether these copy depends on strides, which may differ in mlower. Only a write can tell.
    if operation.name in ("view", "reshape", "flatten", "contiguous"):
        storages = {storage_of(node), storage_of(node.args[0])}
        if storages & written:
            return spell_from_schema(operation) + (".clone()" if len(storages) > 1 else "")
        if operation.name == "contiguous":
            return operation["self"]
        operation.name = operation.name.replace("view", "reshape")
    return SPELLERS.get(operation.name, spell_from_schema)(operation)
