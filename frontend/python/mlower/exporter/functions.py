"""An `autograd.Function` or a gradient hook, as a layer whose module has a `backward`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from mlower.errors import ExportError, Line
from mlower.exporter.statements import Statement
from mlower.exporter.steps import Step, Value, call_step, live_steps
from mlower.exporter.tree import Place, free_name
from mlower.exporter.writer import Writer


@dataclass
class Function:
    name: str
    line: Line | None
    arguments: list[Value]
    outer: list[Step]  # the steps of its caller
    forward: list[Step] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    incoming: list[Value] = field(default_factory=list)  # a gradient for each result
    backward: list[Step] = field(default_factory=list)
    outgoing: list[Value | None] = field(default_factory=list)  # one for each argument


@dataclass
class FunctionModule:
    name: str
    inputs: list[str]
    forward: list[Statement]
    gradients: list[str]
    backward: list[Statement]


def write_module(function: Function) -> tuple[FunctionModule, list[Value]]:
    """With the values to call it on: its arguments, then what else it reads, with no gradient."""
    none = Value("", constant="None")
    needed = {*function.results, *filter(None, function.outgoing)}
    backward = live_steps(function.backward, needed)
    forward = live_steps(function.forward, needed)
    steps = forward + backward
    known = {*function.arguments, *function.incoming, *(v for step in steps for v in step.outputs)}
    read = [*(v for step in steps for v in step.inputs), *function.results, *function.outgoing]
    others = dict.fromkeys(v for v in read if v and v not in known and not v.constant)
    arguments = [*function.arguments, *others]
    outgoing = [value or none for value in [*function.outgoing, *[None] * len(others)]]

    writer = Writer(None, steps, function.results + outgoing, function.line)
    # A tensor that is passed twice has a name for each gradient. The statements use the last.
    inputs = [writer.declare(value, "x") for value in arguments]
    writer.reserve_names()
    forward_body = writer.write(forward, function.results)
    writer.reserve_names()
    gradients = [writer.declare(value, value.name) for value in function.incoming]
    backward_body = writer.write(backward, outgoing)
    name = "".join(word[:1].upper() + word[1:] for word in function.name.split("_"))
    return FunctionModule(name, inputs, forward_body, gradients, backward_body), arguments


def add_function(function: Function, root: Place, owner: Place) -> Step:
    """Gives `owner` the layer, unless it has one like it, and returns the step that calls it."""
    module, arguments = write_module(function)
    name = next((name for name, other in owner.functions.items() if other == module), None)
    wish = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", module.name).lower()
    name = name or free_name(wish, owner.is_taken)
    places = [place for place in root.walk() if place.holder is owner.holder]
    for place in places:
        place.functions[name] = module
    layer = Value(name, [(*place.path, name) for place in places])
    step = call_step(layer, arguments, [Value(name) for _ in function.results])
    step.has_effect = any(each.has_effect for each in function.forward)
    return step


def splice_hook(lists: Sequence[list[Step]], hooked: dict[Value, Value]) -> None:
    """
    The last step calls a hook's layer. A hook sees the gradient from every use of its tensor, the
    earlier ones too, so the step moves in front of those, and they all take its result.

        y = f(h)                   h2 = second(h)
        h.register_hook(first)     h1 = first(h2)
        h.register_hook(second)    y = f(h1)

    Backward then meets the hooks in the order in which they were registered.
    """
    hook = lists[-1].pop()
    tensor = next((raw for raw, last in hooked.items() if last is hook.inputs[1]), hook.inputs[1])
    hook.inputs[1], result = tensor, hook.outputs[0]
    hooked.setdefault(tensor, result)
    users: list[tuple[list[Step], Step]] = []
    is_too_early = False
    for steps in lists:
        for step in steps:
            if tensor in step.inputs[:1] and step.has_effect and step.has_gradient:
                users.clear()  # A write makes it a new tensor to autograd.
            elif tensor in step.inputs and step.has_gradient:
                users.append((steps, step))
            is_too_early = bool(users) and (is_too_early or bool({*step.outputs} & {*hook.inputs}))
    if is_too_early:
        reason = "this hook reads a tensor that is made after the hooked one is used"
        raise ExportError(f"{reason}; register it on a `.clone()`, before any use", hook.line)
    for _, step in users:
        step.inputs = [result if value is tensor else value for value in step.inputs]
    if users:
        steps, first = users[0]
        hook.calls = first.calls
        steps.insert(steps.index(first), hook)
    else:
        lists[-1].append(hook)
    hook.has_gradient = True
