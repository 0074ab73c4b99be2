"""Writes the steps of one call as statements, with the lines and names of the model's source."""

import ast
import collections
import itertools
import re
from collections.abc import Mapping, Sequence

from mlower.errors import Line
from mlower.exporter.literals import BATCH
from mlower.exporter.steps import Step, Value
from mlower.exporter.tree import Place, is_name

RESERVED = {"self", "torch", "F", "nn", "math", "device", "getattr", "float", "min", "max", BATCH}
LOOP_VARIABLE = "each"
LONGEST_OPERAND = 70
AUGMENTED = {"add_": "+=", "sub_": "-=", "mul_": "*=", "div_": "/="}
ASSIGNMENT = re.compile(r"(\w+(?:, \w+)*)(?:: [^=]+)? [-+*/]?= ")
LIST_ITEM = re.compile(r"(self(?:\.\w+|\[\d+\])*)\[(\d+)\]\(")

# The line of Python that each statement, as text, was traced from.
Origins = dict[str, Line | None]


class Filler(ast.NodeTransformer):
    def __init__(self, operands: Sequence[ast.expr]) -> None:
        self.operands = operands

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.operands[int(node.id[1:])] if re.fullmatch(r"_\d+", node.id) else node


def fill(template: str, operands: Sequence[str]) -> str:
    """Puts in only the brackets that are needed."""
    trees = [ast.parse(operand, mode="eval").body for operand in operands]
    return ast.unparse(Filler(trees).visit(ast.parse(template)))


def assigned_names(line: Line | None) -> list[str]:
    match = ASSIGNMENT.match(line.text) if line else None
    return match[1].split(", ") if match else []


def calls_list_item(step: Step | None) -> bool:
    """Such a step may be one turn of a loop, so it gets a statement to itself."""
    paths = step.inputs[0].paths if step and step.source.startswith("_0(") else []
    return any(path[-1].isdigit() for path in paths)


def spell_member(place: Place, value: Value) -> str | None:
    """How this module reaches the value, if it is in its part of the tree."""
    paths = [path for path in value.paths if path[: len(place.path)] == place.path]
    return place.spell(paths[0]) if paths else None


class Writer:
    """A value that is used once waits, as text, to become part of the statement that uses it."""

    def __init__(
        self, place: Place, steps: Sequence[Step], results: Sequence[Value], origins: Origins
    ) -> None:
        self.place, self.steps, self.results, self.origins = place, steps, results, origins
        self.uses = collections.Counter(value for step in steps for value in step.inputs)
        self.uses.update(results)
        self.users = {value: step for step in steps for value in step.inputs}
        self.names: dict[Value, str] = {}  # of the variables that are still needed
        self.waiting: dict[Value, tuple[Step, str, list[Value]]] = {}  # with the variables it reads
        self.statements: list[tuple[bool, str]] = []  # with whether gradients flow

    def declare(self, value: Value, wish: str) -> str:
        stem = wish.strip("_") if is_name(wish.strip("_")) else "x"
        taken = {*self.names.values(), *RESERVED, LOOP_VARIABLE}
        candidates = itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(2)))
        self.names[value] = next(name for name in candidates if name not in taken)
        return self.names[value]

    def operands(self, values: Sequence[Value], reads: list[Value]) -> list[str]:
        texts = []
        for value in values:
            if value in self.waiting:
                _, text, inner = self.waiting.pop(value)
                reads += inner
            elif value in self.names:
                text = self.names[value]
                reads.append(value)
            else:
                text = value.constant or spell_member(self.place, value) or ""
            texts.append(text)
        return texts

    def wishes(self, step: Step) -> list[str]:
        """What goes into a loop gets the name that the loop gives it, to make its turns alike."""
        user = self.users.get(step.outputs[0]) if step.outputs else None
        feeds_loop = user and calls_list_item(user) and user.inputs[1:2] == step.outputs
        names = assigned_names(user.line) if user and feeds_loop else []
        names = names or assigned_names(step.line)
        return names if len(names) >= len(step.outputs) else [v.name for v in step.outputs]

    def emit(self, step: Step, source: str, reads: Sequence[Value]) -> None:
        self.uses.subtract(reads)
        self.names = {value: name for value, name in self.names.items() if self.uses[value]}
        targets = [
            self.declare(value, wish) if self.uses[value] else "_"
            for value, wish in zip(step.outputs, self.wishes(step), strict=False)
        ]
        if any(target != "_" for target in targets):
            source = ast.unparse(ast.parse(f"{fill(step.targets, targets)} = {source}"))
        self.add(step.has_gradient, as_assignment(source), step.line)

    def add(self, has_gradient: bool, text: str, line: Line | None) -> None:
        self.statements.append((has_gradient, text))
        self.origins.setdefault(text, line)

    def flush(self) -> None:
        while self.waiting:
            self.emit(*self.waiting.pop(next(iter(self.waiting))))

    def can_wait(self, step: Step, source: str) -> bool:
        if step.has_effect or step.targets != "_0" or self.uses[step.outputs[0]] != 1:
            return False
        user = self.users.get(step.outputs[0])
        if calls_list_item(step) or calls_list_item(user):
            return False
        if user is None:
            return step.has_gradient
        is_named = user.line != step.line and assigned_names(step.line)
        return (
            user.has_gradient == step.has_gradient
            and len(source) <= LONGEST_OPERAND
            and not is_named
        )

    def write(self) -> list[str]:
        for step in self.steps:
            reads: list[Value] = []
            source = fill(step.source, self.operands(step.inputs, reads))
            if self.can_wait(step, source):
                self.waiting[step.outputs[0]] = step, source, reads
                continue
            if step.has_effect:
                self.flush()
            self.emit(step, source, reads)
        if self.results:
            line = self.steps[-1].line if self.steps else None
            self.add(True, f"return {', '.join(self.operands(self.results, []))}", line)
        lines = []
        for has_gradient, run in itertools.groupby(self.statements, lambda item: item[0]):
            body = fold_loops([text for _, text in run], self.place)
            lines += body if has_gradient else ["with torch.no_grad():", *indented(body)]
        return lines


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def as_assignment(source: str) -> str:
    """`x[0].copy_(y)` was `x[0] = y`, and `x.add_(y)` most likely `x += y`."""
    match ast.parse(source).body[0]:
        case ast.Expr(
            ast.Call(ast.Attribute(ast.Subscript() as target, "copy_" | "fill_"), [value])
        ):
            return f"{ast.unparse(target)} = {ast.unparse(value)}"
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method), [value], [])) if (
            method in AUGMENTED
        ):
            return f"{name} {AUGMENTED[method]} {ast.unparse(value)}"
    return source


def fold_loops(statements: Sequence[str], place: Place) -> list[str]:
    """Statements that differ only in calling the next item of a list become a loop."""
    lengths = {place.spell(part.path): len(part.children) for part in place.walk()}

    def pattern(position: int) -> tuple[str, int, str] | int:
        matches = list(LIST_ITEM.finditer(text := statements[position]))
        if len(matches) != 1:
            return position
        items, index = matches[0].groups()
        return items, int(index) - position, text.replace(matches[0][0], f"{LOOP_VARIABLE}(")

    lines = []
    for key, group in itertools.groupby(range(len(statements)), pattern):
        positions = list(group)
        if isinstance(key, int) or len(positions) == 1:
            lines.append(statements[positions[0]])
            continue
        items, shift, body = key
        if len(positions) != lengths.get(items):
            items += f"[{positions[0] + shift}:{positions[-1] + shift + 1}]"
        lines += [f"for {LOOP_VARIABLE} in {items}:", *indented([body])]
    return lines


def write_body(
    place: Place,
    inputs: Mapping[Value, str],
    steps: Sequence[Step],
    results: Sequence[Value],
    origins: Origins,
) -> tuple[list[str], list[str]]:
    """The names of the inputs, and the lines of forward."""
    writer = Writer(place, steps, results, origins)
    return [writer.declare(value, wish) for value, wish in inputs.items()], writer.write()
