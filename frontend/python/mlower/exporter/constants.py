"""
Works out a traced tensor that comes from constants alone, so that Python can look at it.

Models ask `sizes.tolist()`, `if (mask == 0).any():` or `int(torch.tensor(shape).prod())` of
tensors that no input decides. The tracer knows no contents, so the nodes that lead to such a
tensor are run for real.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import guard_scalar

from mlower.exporter.graph import is_random, storage_of, untraced, written_nodes
from mlower.exporter.literals import SIZE_NAMES, SYMBOLIC, plain_tensor
from mlower.exporter.variables import Variable

LARGEST_CHECKED = 256  # elements of a saved tensor whose contents the description asserts


def is_number(node: Any) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC)


def nodes_behind(last: Any) -> list[Any]:
    """In order: what it is computed from, and the writes into those."""
    needed, storages, found = {last}, {storage_of(last)}, []
    for node in reversed(last.graph.nodes):
        if node in needed or any(storage_of(each) in storages for each in written_nodes(node)):
            found.append(node)
            if not is_number(node):
                needed.update(node.all_input_nodes)
                storages.update(filter(None, map(storage_of, node.all_input_nodes)))
    return found[::-1]


class Constants:
    def __init__(self, tensors: Mapping[Variable, torch.Tensor], read: set[Variable]) -> None:
        """`read` collects the variables that were taken for constants."""
        self.tracer, self.read = get_proxy_mode().tracer, read
        self.tensors = tensors
        self.variables = {
            self.node_of(tensor): variable
            for variable, tensor in tensors.items()
            if variable.may_be_constant
            and not variable.is_trainable
            and not (variable.paths and variable.tensor.numel() > LARGEST_CHECKED)
        }

    def node_of(self, tensor: torch.Tensor) -> Any:
        return get_proxy_slot(tensor, self.tracer, None, lambda slot: slot.proxy.node)

    def is_known(self, node: Any) -> bool:
        if is_number(node):
            number = node.meta["val"].node
            must_vary = number.shape_env in SIZE_NAMES and number.expr.free_symbols
            return number.hint is not None and not must_vary
        if node.op == "placeholder":
            return node in self.variables
        if written_nodes(node) and node.meta.get("custom", {}).get("is_conditional"):
            return False
        return not is_random(node) and "empty" not in getattr(node.target, "_opname", "")

    def run(self, node: Any, values: Mapping[Any, Any]) -> Any:
        if is_number(node):
            return guard_scalar(node.meta["val"])
        with untraced():
            if node.op == "placeholder":
                return plain_tensor(self.variables[node].tensor).clone()
            if node.op == "get_attr":
                return getattr(self.tracer.root, node.target).clone()
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            return node.target(*args, **kwargs)

    def assert_unchanged(self, variable: Variable) -> None:
        """Another weights file could give a saved tensor other contents."""
        with untraced():
            contents = plain_tensor(variable.tensor).tolist()
        tensor = self.tensors[variable]
        message = f"`{variable.name}` differs from what it was at the export, which depends on it"
        torch._assert_async((tensor == torch.tensor(contents, dtype=tensor.dtype)).all(), message)

    def evaluate(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None if it depends on inputs, weights or random numbers."""
        last = self.node_of(tensor)
        nodes = nodes_behind(last) if last else []
        if not nodes or not all(map(self.is_known, nodes)):
            return None
        values: dict[Any, Any] = {}
        for node in nodes:
            values[node] = self.run(node, values)
        for variable in filter(None, map(self.variables.get, nodes)):
            if variable.paths and variable not in self.read:
                self.assert_unchanged(variable)
            self.read.add(variable)
        return values[last]
