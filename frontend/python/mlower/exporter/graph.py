"""The graph that `torch.export` gives, as one flat list of nodes, and what can be asked of them."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from mlower.errors import Line

GRADIENT_REGION = torch.ops.higher_order.wrap_with_set_grad_enabled


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def node_lines(node: Any) -> Sequence[Line]:
    """The line that made the node, and then its callers up to the first outside PyTorch."""
    lines: Sequence[Line] = node.meta.get("custom", {}).get("lines", ())
    return lines


def storage_id(tensor: Any) -> int | None:
    is_dense = torch.is_tensor(tensor) and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_dense else None


def is_same_view(first: Any, second: Any) -> bool:
    """Compares sizes as they are spelled, which ties the trace to none."""
    if storage_id(first) is None or storage_id(first) != storage_id(second):
        return False
    layouts = {repr((t.dtype, t.shape, t.stride(), t.storage_offset())) for t in (first, second)}
    return len(layouts) == 1


def returns_its_operand(node: Any) -> bool:
    """As a write does, or `.to` with nothing to do. The tracer renames the tensor all the same."""
    first = next(iter(node.args), None)
    if not isinstance(first, torch.fx.Node) or node.target is torch.ops.aten.detach.default:
        return False
    return is_same_view(first.meta.get("val"), node.meta.get("val"))


def unchanged_operand(item: Any) -> Any:
    """If this item of a result is a tensor that `broadcast_tensors`, as in a loss, left as it was."""
    source, index = item.args
    if source.target is not torch.ops.aten.broadcast_tensors.default:
        return None
    operand = source.args[0][index]
    return operand if is_same_view(operand.meta.get("val"), item.meta.get("val")) else None


def storage_of(node: Any) -> int | None:
    return storage_id(node.meta.get("val"))


def named_arguments(node: Any) -> dict[str, Any]:
    names = [argument.name for argument in node.target._schema.arguments]
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def written_nodes(node: Any) -> list[Any]:
    """The operands that it writes into."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    given, arguments = named_arguments(node), node.target._schema.arguments
    names = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    # Batch statistics are written in place, though the schemas do not say so.
    if "running_mean" in given and (given.get("training") or given.get("use_input_stats")):
        names += ["running_mean", "running_var"]
    written: list[Any] = []
    torch.fx.map_arg([given.get(name) for name in names], written.append)
    return written


def is_random(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = named_arguments(node)
    is_attention = "query" in given
    return bool(given.get("dropout_p") if is_attention else given.get("train", True))


def copy_nodes(graph: Any, flat: Any, copies: dict[Any, Any], has_gradient: bool) -> Any:
    for node in graph.nodes:
        if node in copies or node.op in ("output", "get_attr"):
            continue
        if node.target is GRADIENT_REGION:
            copies[node] = copy_region(node, flat, copies)
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], tuple | list):
            copies[node] = copies[node.args[0]][node.args[1]]
        else:
            copies[node] = flat.node_copy(node, lambda argument: copies.get(argument))
            copies[node].meta["has_gradient"] = has_gradient
    return torch.fx.map_arg(graph.output_node().args[0], copies.__getitem__)


def copy_region(node: Any, flat: Any, copies: dict[Any, Any]) -> Any:
    has_gradient, body, *arguments = node.args
    inner = getattr(node.graph.owning_module, body.target).graph
    operands = torch.fx.map_arg(arguments, copies.__getitem__)
    copies.update(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
    return copy_nodes(inner, flat, copies, has_gradient)


def flat_graph(program: Any) -> Any:
    """
    The tracer puts what is under `no_grad` in graphs of their own. Here they are
    inlined, and each node's `meta` has `has_gradient`; a placeholder's may have a `constant`.
    """
    flat = torch.fx.Graph()
    copy_nodes(program.graph, flat, {}, True)
    specs, stored = program.graph_signature.input_specs, program.state_dict | program.constants
    for spec, node in zip(specs, flat.find_nodes(op="placeholder"), strict=True):
        if spec.target in stored:
            node.meta["constant"] = stored[spec.target]
    return flat
