"""Adds the steps that carry values out of a part: into variables, and on to the loss."""

from collections.abc import Collection, Sequence

from mlower.errors import Line
from mlower.exporter.steps import Flow, Part, Step, Value, live_steps, placeholder, structure
from mlower.exporter.tree import Place, free_name


def read_by(parts: Sequence[Part]) -> set[Value]:
    inputs = (value for part in parts for step in part.steps for value in step.inputs)
    return {*inputs, *(v for part in parts for v in (*part.results, *part.assigned.values()))}


def substitute(part: Part, replacements: dict[Value, Value]) -> None:
    for step in part.steps:
        step.inputs = [replacements.get(value, value) for value in step.inputs]
    part.results = [replacements.get(value, value) for value in part.results]
    part.assigned = {old: replacements.get(new, new) for old, new in part.assigned.items()}


class Carrier:
    def __init__(self, root: Place, model: Value, flow: Flow, outputs: Sequence[str]) -> None:
        self.root, self.model, self.flow, self.outputs = root, model, flow, outputs
        self.lines = {value: step.line for step in flow.steps for value in step.outputs}
        self.names: set[str] = set()  # of the root's attributes that pass values on

    def line_of(self, value: Value, part: Part) -> Line | None:
        return self.lines.get(value) or part.line

    def set_attribute(self, part: Part, module: Value, name: str, contents: object) -> None:
        inputs = [module]
        source = f"_0.{name} = {structure(contents, lambda value: placeholder(inputs, value))}"
        line = self.line_of(inputs[-1], part)
        part.steps.append(Step(source, inputs, has_effect=True, line=line))

    def assign(self, part: Part, later: Sequence[Part]) -> None:
        """Whatever still needs a variable's old contents gets a copy, made before."""
        needed = {*part.results, *part.assigned.values(), *read_by(later)}
        copies = {old: Value(old.name) for old in part.assigned if old in needed}
        for old, copy in copies.items():
            part.steps.append(Step("_0.clone()", [old], [copy], line=part.line))
        part.results = [copies.get(value, value) for value in part.results]
        for each in later:
            substitute(each, copies)
        for old, new in part.assigned.items():
            step = Step("_0 = _1", [old, copies.get(new, new)], has_effect=True)
            step.line = self.line_of(new, part)
            part.steps.append(step)

    def pass_on(self, part: Part, later: Sequence[Part]) -> None:
        """What a later part reads, and cannot name, goes through an attribute of the root."""
        scope = set(self.flow.scope(self.outputs).values())
        read = read_by(later)
        for value in [
            v for step in part.steps for v in step.outputs if v in read and v not in scope
        ]:
            name = free_name("kept", lambda name: name in self.names or self.root.is_taken(name))
            self.names.add(name)
            self.set_attribute(part, self.model, name, value)
            for each in later:
                substitute(each, {value: Value(name, [(name,)])})

    def finish(self, lasting: Collection[Value]) -> None:
        """An assignment to a variable that is not in `lasting` is dropped: nothing could tell."""
        parts = list(self.flow.parts.values())
        for index, part in enumerate(parts):
            part.assigned = {old: new for old, new in part.assigned.items() if old in lasting}
            for (module, name), contents in part.notes.items():
                if not any(
                    (*path, name) in old.paths for path in module.paths for old in part.assigned
                ):
                    self.set_attribute(part, module, name, contents)
            self.assign(part, parts[index + 1 :])
        needed = set(self.flow.results)
        for part in reversed(parts):
            part.steps = live_steps(part.steps, needed)
        for index, part in enumerate(parts):
            self.pass_on(part, parts[index + 1 :])
