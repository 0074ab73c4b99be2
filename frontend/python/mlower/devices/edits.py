"""The edit that mends a fault, in the words of the user's source."""

import ast
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._device import _device_constructors

from mlower.devices.modules import Attribute, contents
from mlower.devices.placements import Cause, Placement, is_tracked
from mlower.devices.sites import Site, here, site_of, user_frames
from mlower.devices.variables import Variable, expression_of, spell_device

# Functions that take `device=`, beside those of the `new_*` and `*_like` families.
FACTORIES = {function.__name__ for function in _device_constructors()}
# Syntax that a method call can follow without parentheses.
ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


def _line(site: Site, number: int) -> str:
    stop = here()
    elsewhere = f" of {os.path.basename(site.file)}" if stop and stop.file != site.file else ""
    return f"line {number}{elsewhere}"


def replace(site: Site, old: Any, new: str) -> str:
    """Text that spans lines is shown by its first and last."""
    before, after = (_one_line(text) for text in (site.spell(old), new))
    return f"replace `{before}` on {_line(site, old.lineno)} with `{after}`"


def _one_line(text: str) -> str:
    lines = [line.strip() for line in text.splitlines()]
    return f"{lines[0]}...{lines[-1]}" if len(lines) > 2 else " ".join(lines)


def _with_method(site: Site, node: ast.AST, call: str) -> str:
    text = site.spell(node)
    return f"{text}.{call}" if isinstance(node, ATOMS) else f"({text}).{call}"


def _call_at(site: Site | None) -> ast.Call | None:
    node = site.node if site else None
    return node if isinstance(node, ast.Call) else None


def _function_name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def set_keyword(site: Site | None, name: str, value: str) -> str | None:
    """Gives the call at a site a keyword argument, or another value for it."""
    call = _call_at(site)
    if not site or not call:
        return None
    kept = [site.spell(each) for each in call.args]
    kept += [site.spell(each) for each in call.keywords if each.arg != name]
    return replace(site, call, f"{site.spell(call.func)}({', '.join([*kept, f'{name}={value}'])})")


def move_result(site: Site | None, device: Any) -> str | None:
    """Moves what the call at a site returns."""
    call = _call_at(site)
    if not site or not call:
        return None
    return replace(site, call, _with_method(site, call, f"to({spell_device(device, site)})"))


def _move_operand(placement: Placement, device: Any) -> str:
    """Moves an operand of the running expression."""
    site, operand = here(), expression_of(placement)
    move = f"to({spell_device(device, site)})"
    if not site or not operand:
        return f"move it with `.{move}`"
    return replace(site, operand, _with_method(site, operand, move))


def move_tensor(placement: Placement, variable: Variable | None, device: Any) -> str:
    """Where a tensor begins, one edit serves all its uses. A batch is moved as a whole."""
    if edit := _keep_result(placement):
        return edit
    at_origin = _start_on_device(placement, device)
    if not variable:
        return at_origin or _move_operand(placement, device)
    before_use = _move_variable(variable, device)
    return (
        f"{at_origin}, or {before_use}" if at_origin and is_tracked(variable.value) else before_use
    )


def _start_on_device(placement: Placement, device: Any) -> str | None:
    site, call = placement.site, _call_at(placement.site)
    is_inside_the_call = any(site_of(frame) == site for frame in user_frames())
    if not call or is_inside_the_call or placement.on_gpu or placement.has_company:
        return None
    name, spelled = _function_name(call), spell_device(device, site)
    if placement.cause is Cause.LOADED and ast.unparse(call.func) == "torch.load":
        return set_keyword(site, "map_location", spelled)
    if placement.cause is not Cause.MADE:
        return None
    is_factory = name in FACTORIES and ast.unparse(call.func).startswith(("torch.", name))
    if is_factory or name.endswith("_like") or name.startswith("new_"):
        return set_keyword(site, "device", spelled)
    # Any other call may have made the tensor on the way to a result of another kind.
    return move_result(site, device) if name.endswith(("Tensor", "from_numpy")) else None


def _keep_result(placement: Placement) -> str | None:
    """For `x.to(device)` as a statement."""
    site = placement.last_move
    call = _call_at(site)
    if not site or not call or not isinstance(call.func, ast.Attribute):
        return None
    statement = site.statement
    if not isinstance(statement, ast.Expr) or statement.value is not call:
        return None
    edit = replace(site, call, f"{site.spell(call.func.value)} = {site.spell(call)}")
    return f"{edit}: a tensor is not moved in place"


def _move_variable(variable: Variable, device: Any) -> str:
    site, name, value = site_of(variable.frame), variable.name, variable.value
    move = f"to({spell_device(device, site)})"
    if hasattr(value, "to"):
        moved = f"{name}.{move}"
    else:
        fields = value.values() if isinstance(value, Mapping) else value
        field = f"v.{move}" + (
            "" if all(map(is_tracked, fields)) else " if torch.is_tensor(v) else v"
        )
        if isinstance(value, Mapping):
            moved = f"{{k: {field} for k, v in {name}.items()}}"
        else:
            moved = f"{type(value).__name__}({field} for v in {name})"
            moved = moved if not hasattr(value, "_make") else moved.replace("(", "._make(", 1)
    line = statement.lineno if (statement := site.statement) else site.line
    return f"add `{name} = {moved}` before {_line(site, line)}"


def register(attribute: Attribute) -> str | None:
    """Lets `.to(device)` of the holder find what a plain attribute holds, if anything can."""
    value, name, assignment = attribute.value, attribute.name, attribute.assignment
    if isinstance(value, torch.Tensor):
        if not assignment:
            return None
        site, right = assignment
        new = f'self.register_buffer("{name}", {site.spell(right)})'
        if value.requires_grad:
            new = f"self.{name} = nn.Parameter({site.spell(right)})"
        return f"{replace(site, site.node or right, new)}, which `.to()` moves"
    holds_modules = any(True for _ in contents(value, nn.Module))
    if not holds_modules and not any(True for _ in contents(value, nn.Parameter)):
        return None
    wrapper = "nn.Module" if holds_modules else "nn.Parameter"
    wrapper += "Dict" if isinstance(value, dict) else "List"
    if not assignment:
        return f"make `self.{name}` an `{wrapper}`"
    site, right = assignment
    return replace(site, right, f"{wrapper}({site.spell(right)})")


def copy_to_host(tensor: Any, placement: Placement) -> str:
    """For the call that is running, which needs this tensor on the CPU."""
    site, copy = here(), "detach().cpu()" if tensor.requires_grad else "cpu()"
    call, operand = _call_at(site), expression_of(placement)
    if site and call and isinstance(call.func, ast.Attribute) and call.func.attr == "numpy":
        return replace(site, call, _with_method(site, call.func.value, f"{copy}.numpy()"))
    if site and operand:
        return replace(site, operand, _with_method(site, operand, copy))
    return f"copy the tensor with `.{copy}` first; `.item()` gives a single number"


def cast_instead(cast: str, device: Any) -> str:
    """For the old constructor that is running."""
    site = here()
    method = f"{cast}()" if device.type == "cpu" else f"{cast}().to({spell_device(device, site)})"
    call = _call_at(site)
    if not site or not call or not call.args:
        return f"convert the tensor with `.{method}`"
    if site.spell(call.args[0]).endswith(f".{method}"):
        return replace(site, call, site.spell(call.args[0]))
    return replace(site, call, _with_method(site, call.args[0], method))
