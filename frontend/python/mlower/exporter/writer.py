"""Writes the steps of one call as statements, with the lines and names of the model's source."""

import ast
import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from mlower.errors import Line
from mlower.exporter.statements import (
    CHECKPOINT,
    LOOP_VARIABLE,
    Statement,
    block,
    expression,
    fold_loops,
)
from mlower.exporter.steps import Role, Step, Value
from mlower.exporter.tree import RESERVED, Place, free_name, is_name

LARGEST_OPERAND = 14  # names, attributes and constants
AUGMENTED = {"add_": ast.Add, "sub_": ast.Sub, "mul_": ast.Mult, "div_": ast.Div}
ASSIGNMENT = re.compile(r"(\w+(?:, \w+)*)(?:: [^=]+)? [-+*/]?= ")

BARE_NAME = re.compile(r"(?<![\w.])[A-Za-z]\w*(?![\w=(.])")


class Filler(ast.NodeTransformer):
    def __init__(self, operands: Sequence[ast.expr]) -> None:
        self.operands = operands

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.operands[int(node.id[1:])] if re.fullmatch(r"_\d+", node.id) else node


def fill(template: str, operands: Sequence[ast.expr]) -> ast.stmt:
    tree: ast.stmt = Filler(operands).visit(ast.parse(template).body[0])
    return tree


def value_of(tree: ast.stmt) -> ast.expr:
    assert isinstance(tree, ast.Expr)
    return tree.value


def is_short(tree: ast.AST) -> bool:
    words = (n for n in ast.walk(tree) if isinstance(n, ast.Name | ast.Attribute | ast.Constant))
    return sum(1 for _ in words) <= LARGEST_OPERAND


def as_assignment(tree: ast.stmt) -> ast.stmt:
    """`x[0].copy_(y)` was `x[0] = y`, and `x.add_(y)` most likely `x += y`."""
    match tree:
        case ast.Expr(
            ast.Call(ast.Attribute(ast.Subscript() as item, "copy_" | "fill_"), [value], [])
        ):
            return ast.Assign([item], value)
        case ast.Expr(ast.Call(ast.Attribute(ast.Name() as name, method), [value], [])) if (
            method in AUGMENTED
        ):
            return ast.AugAssign(name, AUGMENTED[method](), value)
    return tree


def assigned_names(line: Line | None) -> list[str]:
    match = ASSIGNMENT.match(line.text) if line else None
    return match[1].split(", ") if match else []


def calls_list_item(step: Step | None) -> bool:
    """Such a step may be one turn of a loop, so it gets a statement to itself."""
    is_call = step and step.source.startswith(("_0(", f"{CHECKPOINT}(_0,"))
    paths = step.inputs[0].paths if step and is_call else []
    return any(path and path[-1].isdigit() for path in paths)


def spell_member(place: Place | None, value: Value) -> str | None:
    """How this module reaches the value, if it is in its part of the tree."""
    paths = [path for path in value.paths if place and path[: len(place.path)] == place.path]
    return place.spell(paths[0]) if place and paths else None


class Waiting(NamedTuple):
    step: Step
    tree: ast.stmt
    reads: list[Value]  # the variables in the tree


class Writer:
    """A value that is used once waits, as a tree, to become part of the statement that uses it."""

    def __init__(
        self,
        place: Place | None,
        steps: Sequence[Step],
        results: Sequence[Value],
        line: Line | None,
    ) -> None:
        """`line` is the origin of statements that have no other."""
        self.place, self.line = place, line
        self.uses = collections.Counter(value for step in steps for value in step.inputs)
        self.uses.update(results)
        self.users = {value: step for step in steps for value in step.inputs}
        self.names: dict[Value, str] = {}  # of the variables that are still needed
        sources = (step.source.partition("'")[0] for step in steps)
        consts = (name for source in sources for name in BARE_NAME.findall(source))
        self.reserved = {*RESERVED, LOOP_VARIABLE, *consts}
        self.declared: set[str] = set()
        self.outer: list[list[tuple[bool, Statement]]] = []  # each ends in an `if` that is open
        self.waiting: dict[Value, Waiting] = {}
        self.statements: list[tuple[bool, Statement]] = []  # with whether gradients flow

    def declare(self, value: Value, wish: str) -> str:
        stem = wish.strip("_") if is_name(wish.strip("_")) else "x"
        # The two ways of a condition may not leave unlike things under one name.
        taken = {*self.names.values(), *self.reserved, *(self.declared if self.outer else ())}
        if value in self.names:
            self.reserved.add(self.names[value])
        self.names[value] = free_name(stem, taken.__contains__)
        self.declared.add(self.names[value])
        return self.names[value]

    def reserve_names(self) -> None:
        """No later statement assigns to a variable that exists now."""
        self.reserved.update(self.names.values())

    def operands(self, values: Sequence[Value], reads: list[Value]) -> list[ast.expr]:
        trees = []
        for value in values:
            if value in self.waiting:
                _, tree, inner = self.waiting.pop(value)
                trees.append(value_of(tree))
                reads += inner
            elif value in self.names:
                trees.append(ast.Name(self.names[value], ast.Load()))
                reads.append(value)
            else:
                text = value.constant or spell_member(self.place, value)
                assert text, f"nothing makes {value.name}"
                trees.append(expression(text))
        return trees

    def wishes(self, step: Step) -> list[str]:
        """What goes into a loop gets the name that the loop gives it, to make its turns alike."""
        user = self.users.get(step.outputs[0]) if step.outputs else None
        feeds_loop = user and calls_list_item(user) and user.inputs[1:2] == step.outputs
        names = assigned_names(user.line) if user and feeds_loop else []
        names = names or assigned_names(step.line)
        return names if len(names) >= len(step.outputs) else [v.name for v in step.outputs]

    def emit(self, step: Step, tree: ast.stmt, reads: Sequence[Value]) -> None:
        self.uses.subtract(reads)
        self.names = {value: name for value, name in self.names.items() if self.uses[value]}
        targets = [
            self.names.get(value) or (self.declare(value, wish) if self.uses[value] else "_")
            for value, wish in zip(step.outputs, self.wishes(step), strict=False)
        ]
        if any(target != "_" for target in targets):
            pattern = fill(step.targets, [ast.Name(name, ast.Store()) for name in targets])
            tree = ast.Assign([value_of(pattern)], value_of(tree))
        statement = Statement(as_assignment(tree), step.line or self.line)
        self.statements.append((step.has_gradient, statement))

    def flush(self) -> None:
        while self.waiting:
            self.emit(*self.waiting.pop(next(iter(self.waiting))))

    def can_wait(self, step: Step, tree: ast.stmt) -> bool:
        if step.has_effect or step.targets != "_0" or self.uses[step.outputs[0]] != 1:
            return False
        if step.role is Role.MERGE:
            return False
        user = self.users.get(step.outputs[0])
        if calls_list_item(step) or calls_list_item(user):
            return False
        if user is None:
            return step.has_gradient
        is_named = user.line != step.line and assigned_names(step.line)
        return user.has_gradient == step.has_gradient and is_short(tree) and not is_named

    def add_return(self, results: Sequence[Value], line: Line | None) -> None:
        returned = {value: self.waiting.pop(value) for value in results if value in self.waiting}
        self.flush()
        self.waiting = returned
        trees = self.operands(results, [])
        tree = ast.Return(trees[0] if len(trees) == 1 else ast.Tuple(trees, ast.Load()))
        self.statements.append((True, Statement(tree, line or self.line)))

    def write(self, steps: Sequence[Step], results: Sequence[Value]) -> list[Statement]:
        for step in steps:
            reads: list[Value] = []
            tree = fill(step.source, self.operands(step.inputs, reads))
            if self.can_wait(step, tree):
                self.waiting[step.outputs[0]] = Waiting(step, tree, reads)
                continue
            if step.has_effect:
                self.flush()
            if step.role in (Role.PLAIN, Role.MERGE):
                self.emit(step, tree, reads)
            else:
                self.turn(step, tree, reads)
        if results:
            self.add_return(results, steps[-1].line if steps else None)
        return self.take_statements()

    def turn(self, step: Step, tree: ast.stmt, reads: Sequence[Value]) -> None:
        """Starts or ends a way of a condition."""
        if step.role is Role.IF:
            self.emit(step, ast.If(value_of(tree), [ast.Pass()], []), reads)
            self.outer.append(self.statements)
            self.statements = []
            return
        header, way = self.outer[-1][-1][1], self.take_statements()
        if step.role is Role.ELSE:
            header.body = way or [Statement(ast.Pass(), header.line)]
        else:
            header.orelse, self.statements = way, self.outer.pop()
            self.statements[-1] = (True, header)

    def take_statements(self) -> list[Statement]:
        parts = self.place.walk() if self.place else ()
        lengths = {
            self.place.spell(p.path): len(p.children) for p in parts if self.place and p.children
        }
        statements = []
        for has_gradient, run in itertools.groupby(self.statements, lambda item: item[0]):
            body = fold_loops([statement for _, statement in run], lengths)
            statements += body if has_gradient else [block("with torch.no_grad()", body)]
        self.statements = []
        return statements
