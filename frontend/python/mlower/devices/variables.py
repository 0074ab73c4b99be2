"""The user's names for a tensor and for a device, found in the frames that are running."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from mlower.devices.modules import state_of
from mlower.devices.placements import Placement, is_tracked, placement_of, share_memory
from mlower.devices.sites import Site, receiver_of, site_of, site_of_node, syntax_of, user_frames

# A longer list is taken for a data set, not for a batch.
BATCH_FIELDS = 64
LONGEST_NAME = 48


def _value_of(node: ast.AST, frame: FrameType) -> Any:
    """What `a`, `a.b` or `a["b"]` stands for, found without running any of the user's code."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        members = getattr(_value_of(node.value, frame), "__dict__", {})
        tables = [members, *(members.get(n, {}) for n in ("_parameters", "_buffers", "_modules"))]
        return next((table[node.attr] for table in tables if node.attr in table), None)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        container = _value_of(node.value, frame)
        return dict.get(container, node.slice.value) if isinstance(container, dict) else None
    return None


def _running_nodes(frame: FrameType) -> Iterator[ast.AST]:
    """The parts of the expression that a frame is working on."""
    site = site_of(frame)
    node = site.node
    if node is None or isinstance(getattr(node, "ctx", None), ast.Store):
        node = site.statement
    return ast.walk(node) if node and not hasattr(node, "body") else iter(())


def _tensors_named(nodes: Iterable[ast.AST], frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The tensors that these nodes name, and the parameters and buffers of modules among them."""
    for node in nodes:
        value = _value_of(node, frame)
        if isinstance(value, nn.Module):
            for name, tensor in state_of(value).items():
                yield re.sub(r"\.(\d+)\b", r"[\1]", f"{ast.unparse(node)}.{name}"), tensor
        elif is_tracked(value):
            yield ast.unparse(node), value


def _operands(node: ast.AST | None) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right) | ast.Subscript(left, right):
            return [left, right]
        case ast.Compare(left, _, rights):
            return [left, *rights]
        case ast.Call(function, arguments, keywords):
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            given = [*receiver, *arguments, *(keyword.value for keyword in keywords)]
            return [part for each in given for part in getattr(each, "elts", [each])]
    return []


def expression_of(placement: Placement) -> ast.expr | None:
    """The operand in the user's running expression that is this tensor, if that can be told."""
    frame = next(user_frames(), None)
    if not frame:
        return None
    node = site_of(frame).node
    computed = []
    for operand in _operands(node):
        value = _value_of(operand, frame)
        if is_tracked(value) and placement_of(value) is placement:
            return operand
        if value is None and isinstance(operand, ast.Call | ast.BinOp | ast.Subscript):
            computed.append(operand)
    for operand in computed:
        named = _tensors_named(ast.walk(operand), frame)
        is_made_there = placement.site == site_of_node(frame.f_code.co_filename, operand)
        if is_made_there or any(placement_of(each) is placement for _, each in named):
            return operand
    # A layer may have made the tensor itself, so this last resort is not for its arguments.
    callee = _value_of(node.func, frame) if isinstance(node, ast.Call) else None
    return computed[0] if len(computed) == 1 and not isinstance(callee, nn.Module) else None


def name_of(tensor: Any, placement: Placement) -> str | None:
    """What the user's running expression calls a tensor."""
    frame = next(user_frames(), None)
    for name, named in _tensors_named(_running_nodes(frame), frame) if frame else ():
        if share_memory(named, tensor):
            return name
    operand = expression_of(placement)
    text = ast.unparse(operand) if operand else ""
    return text if 0 < len(text) <= LONGEST_NAME else None


class Variable(NamedTuple):
    name: str
    value: Any  # a tensor, or a batch of them
    frame: FrameType


def _variables_in(frame: FrameType, placement: Placement) -> Iterator[Variable]:
    """Those of the running expression that can be assigned, and hold a tensor so placed."""
    if frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
        return
    for node in _running_nodes(frame):
        if not isinstance(node, ast.Name) or node.id in frame.f_code.co_freevars:
            continue
        value = frame.f_locals.get(node.id)
        if isinstance(value, Mapping | list | tuple) and len(value) <= BATCH_FIELDS:
            fields = value.values() if isinstance(value, Mapping) else value
        else:
            fields = [value]
        if any(is_tracked(field) and placement_of(field) is placement for field in fields):
            yield Variable(node.id, value, frame)


def variable_for(placement: Placement) -> Variable | None:
    """The variable to move: outside the model if it came from there, and as far out as it was
    handed down unchanged, so that one move serves all its uses."""
    if placement.has_company and isinstance(expression_of(placement), ast.Call | ast.BinOp):
        return None  # the operand may be computed from other CPU tensors too
    best = None
    for frame in user_frames():
        found = list(_variables_in(frame, placement))
        if best and not isinstance(receiver_of(best.frame), nn.Module):
            found = [each for each in found if each.value is best.value]
            if not found:
                return None if _is_made_in_arguments(placement, frame) else best
        best = found[0] if found else best
    return best


def _is_made_in_arguments(placement: Placement, frame: FrameType) -> bool:
    arguments, file = _operands(site_of(frame).node), frame.f_code.co_filename
    return any(site_of_node(file, argument) == placement.site for argument in arguments)


def spell_device(device: Any, site: Site | None) -> str:
    """An expression for a device that is valid at a site."""
    if site:
        for name, value in _visible_at(site):
            if is_tracked(value) and placement_of(value).device == device:
                return f"{name}.device"
            if isinstance(value, str | torch.device) and str(value) in _spellings(device):
                return name
    return f'"{_spellings(device)[-1]}"'


def _spellings(device: Any) -> list[str]:
    return [str(device), device.type] if device.index == 0 else [str(device)]


def _visible_at(site: Site) -> Iterator[tuple[str, Any]]:
    """Names that are sure to be bound at a site, best first, with their present values."""
    running = [frame for frame in user_frames() if frame.f_code.co_filename == site.file]
    for frame in running:
        code = frame.f_code
        if code.co_name != "<module>" and any(n == site.line for _, _, n in code.co_lines()):
            arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            if isinstance(receiver_of(frame), nn.Module):
                yield from ((name, frame.f_locals.get(name)) for name in arguments)
            yield from _device_names(frame.f_locals, site, code.co_firstlineno, arguments)
            for name in arguments:
                members = getattr(frame.f_locals.get(name), "__dict__", {})
                yield f"{name}.device", members.get("device")
    if running:
        yield from _device_names(running[0].f_globals, site, 1, ())


def _device_names(
    scope: Mapping[str, Any], site: Site, first_line: int, given: tuple[str, ...]
) -> Iterator[tuple[str, Any]]:
    assigned = {
        node.id
        for node in ast.walk(syntax_of(site.file))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        if first_line <= node.lineno < site.line
    }
    for name, value in list(scope.items()):
        if (name in assigned or name in given) and isinstance(value, str | torch.device):
            yield name, value
