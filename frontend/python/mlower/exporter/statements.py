"""Statements as syntax trees with their origins: loops, the merging of two modes, and printing."""

import ast
import copy
import difflib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mlower.errors import Line

LOOP_VARIABLE = "each"
CHECKPOINT = "torch.utils.checkpoint.checkpoint"


@dataclass(eq=False)
class Statement:
    """For `if`, `for` and `with`, `tree` is the header alone. Equality ignores the origin."""

    tree: ast.stmt
    line: Line | None
    body: list["Statement"] = field(default_factory=list)
    orelse: list["Statement"] = field(default_factory=list)

    def trees(self) -> Iterator[ast.stmt | None]:
        """In order, with None after each block."""
        yield self.tree
        for block in (self.body, self.orelse) if self.body else ():
            for statement in block:
                yield from statement.trees()
            yield None

    def key(self) -> tuple[str | None, ...]:
        return tuple(ast.dump(tree) if tree else None for tree in self.trees())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statement) and self.key() == other.key()


class Printed(str):
    """A string of a description, which knows the line of Python that it came from."""

    line: Line | None = None


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def block(header: str, body: Sequence[Statement], orelse: Sequence[Statement] = ()) -> Statement:
    return Statement(ast.parse(f"{header}: pass").body[0], body[0].line, list(body), list(orelse))


def with_origin(text: str, line: Line | None) -> Printed:
    """Of a file's name, only what cannot end the comment or upset a terminal is kept."""
    name = re.sub(r"[^\w.<>+-]", "_", os.path.basename(line.file)) if line else ""
    printed = Printed(f"{text}  # {name}:{line.number}" if line else text)
    printed.line = line
    return printed


def print_statements(statements: Sequence[Statement], indent: str = "") -> list[Printed]:
    rows = []
    for statement in statements:
        text = ast.unparse(ast.fix_missing_locations(statement.tree)).partition("\n")[0]
        rows.append(with_origin(indent + text, statement.line))
        rows += print_statements(statement.body, indent + "    ")
        if statement.orelse:
            rows.append(with_origin(f"{indent}else:", statement.orelse[0].line))
            rows += print_statements(statement.orelse, indent + "    ")
    return rows


def called_items(tree: ast.AST) -> list[ast.Subscript]:
    """`self.blocks[3]`, wherever such an item is called, directly or through `checkpoint`."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    callees = (
        call.args[0]
        if isinstance(call.func, ast.Attribute) and ast.unparse(call.func) == CHECKPOINT
        else call.func
        for call in calls
    )
    return [callee for callee in callees if isinstance(callee, ast.Subscript)]


class Looper(ast.NodeTransformer):
    """Puts the loop's variable in the place of an item."""

    def __init__(self, item: ast.Subscript) -> None:
        self.item = item

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return (
            ast.Name(LOOP_VARIABLE, ast.Load()) if node is self.item else self.generic_visit(node)
        )


def as_turn(statement: Statement) -> tuple[ast.expr, int, Statement] | None:
    """If it calls one item of a list: the list, the index, and the statement as a loop's body."""
    if len(called_items(statement.tree)) != 1:
        return None
    tree = copy.deepcopy(statement.tree)
    match called_items(tree)[0]:
        case ast.Subscript(items, ast.Constant(int(index))) as item:
            return items, index, Statement(Looper(item).visit(tree), statement.line)
    return None


def fold_loops(statements: Sequence[Statement], lengths: dict[str, int]) -> list[Statement]:
    """Statements that differ only in calling the next item of a list become a loop."""
    turns = [as_turn(statement) for statement in statements]

    def pattern(position: int) -> object:
        turn = turns[position]
        return (ast.dump(turn[0]), turn[1] - position, turn[2].key()) if turn else position

    folded = []
    for _, group in itertools.groupby(range(len(statements)), pattern):
        first, *rest = group
        if not (rest and (turn := turns[first])):
            folded.append(statements[first])
            continue
        items, start, count = ast.unparse(turn[0]), turn[1], len(rest) + 1
        part = "" if count == lengths.get(items) else f"[{start}:{start + count}]"
        folded.append(block(f"for {LOOP_VARIABLE} in {items}{part}", [turn[2]]))
    return folded


def is_setting(node: ast.AST) -> bool:
    """A flag or a rate: what may differ between two statements that become one."""
    return isinstance(node, ast.Constant) and isinstance(node.value, bool | float)


def settings_of(statement: Statement) -> list[ast.Constant]:
    nodes = (node for tree in statement.trees() if tree for node in ast.walk(tree))
    return [node for node in nodes if isinstance(node, ast.Constant) and is_setting(node)]


def outline(statement: Statement) -> tuple[str | None, ...]:
    blank = copy.deepcopy(statement)
    for setting in settings_of(blank):
        setting.value = 0.0
    return blank.key()


class Chooser(ast.NodeTransformer):
    """Makes each setting of training depend on the mode, if evaluation has another."""

    def __init__(self, others: dict[ast.Constant, ast.Constant]) -> None:
        self.others = others

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        other = self.others.get(node, node)
        if repr(other.value) == repr(node.value):
            return node
        if node.value is True and other.value is False:
            return expression("self.training")
        return ast.IfExp(expression("self.training"), node, other)


def merge_settings(training: Statement, evaluation: Statement) -> Statement:
    chooser = Chooser(dict(zip(settings_of(training), settings_of(evaluation), strict=True)))
    for tree in filter(None, training.trees()):
        chooser.visit(tree)
    return training


def drop_idle_dropout(statement: Statement) -> None:
    """`dropout_p=0.0` is only written so that both modes read alike."""
    for node in (node for tree in statement.trees() if tree for node in ast.walk(tree)):
        if isinstance(node, ast.Call):
            node.keywords = [
                each
                for each in node.keywords
                if (each.arg, getattr(each.value, "value", None)) != ("dropout_p", 0.0)
            ]


def merge_modes(training: Sequence[Statement], evaluation: Sequence[Statement]) -> list[Statement]:
    """In either mode, the result runs exactly that mode's statements."""
    first, second = ([*map(outline, side)] for side in (training, evaluation))
    alignment = difflib.SequenceMatcher(None, first, second, autojunk=False)
    merged: list[Statement] = []
    for kind, a, a_end, b, b_end in alignment.get_opcodes():
        ours, theirs = training[a:a_end], evaluation[b:b_end]
        if kind == "equal":
            merged += map(merge_settings, ours, theirs)
        elif ours:
            merged.append(block("if self.training", ours, theirs))
        else:
            merged.append(block("if not self.training", theirs))
    for statement in merged:
        drop_idle_dropout(statement)
    return merged
