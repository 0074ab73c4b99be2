"""
Rewrites a function so that `ways.py` decides each of its conditions, and may run both ways.

    if mask.any():          with _mlower_ways.branch(mask.any(), locals(), ("x",)) as _way_1:
        x = f(x)                if _way_1.takes_first:
    else:                           x = f(x)
        x = g(x)                _way_1.end_first(locals())     and x is what it was before
                                if _way_1.takes_second:
                                    x = g(x)
                                _way_1.end_second(locals())    and x is the merged one
"""

import ast
import contextlib
import linecache
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, TypeGuard

from mlower.exporter.conversions import BUILTINS
from mlower.exporter.holders import nested_code

WAYS, RESULT, ITEM = "_mlower_ways", "_mlower_result", "_mlower_item"
BRANCH = """
with {ways}.branch(_0, locals(), {names}) as {way}:
    if {way}.takes_first: pass
    {way}.end_first(locals())
    if {way}.is_open: pass
    if {way}.takes_second: pass
    {way}.end_second(locals())
    if {way}.is_open: pass
"""
LOOP = """
{going} = True
for {turn} in _0:
    if {turn}:
        if {going}:
            target = {turn}.item()
    if {ways}.loops.has_ended({turn}, {going}): break
"""
UPDATE = """
{name} = {way}.variables.get({name!r})
if {name!r} not in {way}.variables: del {name}
"""


def parse_at(text: str, origin: ast.AST, *operands: ast.expr) -> list[Any]:
    """Statements at the line of `origin`, with the operands in place of `_0` and so on."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return operands[int(node.id[1:])] if node.id[1:].isdigit() else node

    tree = ast.parse(text)
    for node in ast.walk(tree):
        for key in ("lineno", "col_offset"):
            setattr(node, key, getattr(origin, key))
            setattr(node, f"end_{key}", getattr(origin, key))
    return list(Filler().visit(tree).body)


def call_at(text: str, origin: ast.AST, *operands: ast.expr) -> Any:
    return parse_at(f"{WAYS}.{text}", origin, *operands)[0].value


def can_defer(*trees: ast.AST) -> bool:
    """Whether they mean the same inside a lambda."""
    return not any(
        isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
        or getattr(node, "id", "") in ("super", "locals")
        for tree in trees
        for node in ast.walk(tree)
    )


def makes_closure(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Lambda | ast.GeneratorExp) for node in ast.walk(tree))


def is_plain_call(node: ast.expr, names: Sequence[str]) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in names and not node.keywords


def iterable_of(source: ast.expr) -> Any:
    """What a loop runs over, with the calls that could take a varying length left to `loops.py`."""
    match source:
        case ast.Call(ast.Attribute(owner, "unbind"), args, keywords) if (
            args or ast.unparse(owner) != "torch"
        ):
            method, operands = "unbind", args if ast.unparse(owner) == "torch" else [owner, *args]
        case ast.Call(ast.Name("range") as function, args, keywords):
            method, operands = "call", [function, *args]
        case ast.Call(ast.Name("reversed" | "enumerate" | "zip") as function, args, keywords):
            method, operands = "call", [function, *map(iterable_of, args)]
        case _:
            return source
    call = call_at(f"loops.{method}()", source)
    call.args, call.keywords = operands, keywords
    return call


def turns_of(source: ast.expr) -> Any:
    return call_at("loops.turns(_0)", source, iterable_of(source))


def has_no_call(tree: ast.AST) -> bool:
    return not any(isinstance(node, ast.Call) for node in ast.walk(tree))


def conjuncts(test: ast.expr) -> Iterator[ast.expr]:
    """`a and 0 <= n < 8` is `a`, `0 <= n` and `n < 8`."""
    match test:
        case ast.BoolOp(ast.And(), values):
            for value in values:
                yield from conjuncts(value)
        case ast.Compare(left, [first, second], [middle, right]) if has_no_call(middle):
            yield ast.copy_location(ast.Compare(left, [first], [middle]), test)
            yield ast.copy_location(ast.Compare(middle, [second], [right]), test)
        case _:
            yield test


def assigned_names(trees: Iterable[ast.AST]) -> Iterator[str]:
    for node in trees:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif not isinstance(node, ast.comprehension):
            yield from assigned_names(ast.iter_child_nodes(node))


class Appends(ast.NodeTransformer):
    """Makes `items.append(x)` and its kin assignments, for a function's own variables."""

    def __init__(self, variables: Collection[str]) -> None:
        self.variables = variables

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.FunctionDef() | ast.ClassDef() | ast.expr():
                return node
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item], [])):
                call = f"append({name}, _0)"
            case ast.Expr(
                ast.Call(ast.Attribute(ast.Name(name), "insert"), [ast.Constant(0), item], [])
            ):
                call = f"append({name}, _0, at_front=True)"
            case ast.AugAssign(ast.Name(name), ast.Add(), ast.List() as item):
                call = f"extend({name}, _0)"
            case _:
                return self.generic_visit(node)
        if name not in self.variables or isinstance(item, ast.Starred):
            return node
        return parse_at(f"{name} = {WAYS}.{call}", node, item)[0]


def ends_in(body: Sequence[ast.stmt], kind: Any) -> bool:
    match body:
        case [*_, ast.If(_, first, second)]:
            return ends_in(first, kind) and ends_in(second, kind)
    return bool(body) and isinstance(body[-1], kind)


def always_raises(body: Sequence[ast.stmt]) -> bool:
    """What it does before, such as printing, then matters to no result."""
    exits = (ast.Return, ast.Continue, ast.Break)
    has_exit = any(isinstance(node, exits) for each in body for node in ast.walk(each))
    return bool(body) and isinstance(body[-1], ast.Raise) and not has_exit


def without_exits(body: list[ast.stmt], kind: Any, going: str = "") -> list[ast.stmt]:
    """
    `if c: continue` and a rest become `if c: pass` and `else:` that rest. Likewise `return`, which
    assigns its value, and `break`, which clears the variable `going`.
    """
    for index, statement in enumerate(body):
        rest = body[index + 1 :]
        if isinstance(statement, kind):
            if value := getattr(statement, "value", None):
                return body[:index] + parse_at(f"{RESULT} = _0", statement, value)
            last = f"{going} = False" if isinstance(statement, ast.Break) else "pass"
            return body[:index] + parse_at(last, statement)
        if not isinstance(statement, ast.If):
            continue
        if ends_in(statement.body, kind):
            statement.orelse += rest
        elif ends_in(statement.orelse, kind):
            statement.body += rest
        elif rest:
            continue
        statement.body = without_exits(statement.body, kind, going)
        statement.orelse = without_exits(statement.orelse, kind, going)
        return body[: index + 1]
    return body


class Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.count = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        start, end = parse_at(f"{RESULT} = None\nreturn {RESULT}", node)
        body = list(map(Appends({*assigned_names(node.body)}).visit, node.body))
        node.body = [start, *without_exits(body, ast.Return), end]
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> Any:
        """Each turn is put under the condition that the loop has it, and that no `break` has come."""
        if node.orelse:
            node.body = without_exits(node.body, ast.Continue)
            return self.generic_visit(node)
        self.count += 1
        turn, going = f"_turn_{self.count}", f"_going_{self.count}"
        start, loop = parse_at(
            LOOP.format(ways=WAYS, turn=turn, going=going), node, turns_of(node.iter)
        )
        leave = loop.body.pop()
        body = loop.body[0].body[0].body
        body[0].targets = [node.target]
        body += without_exits(node.body, ast.Continue | ast.Break, going)
        self.generic_visit(loop)
        loop.body.append(leave)
        return [start, loop]

    def over_turns(self, method: str, node: ast.ListComp | ast.GeneratorExp) -> Any:
        """A call with a comprehension's turns, and functions from an item to its test and element."""
        loop = node.generators[0]
        parts = [node.elt, *loop.ifs]
        if (
            node.generators[1:]
            or loop.is_async
            or not can_defer(node)
            or any(map(makes_closure, parts))
        ):
            return None
        tests = [*map(self.visit, loop.ifs)] or [ast.copy_location(ast.Constant(True), node)]
        keep = self.condition(ast.copy_location(ast.BoolOp(ast.And(), tests), node))
        each = f"for {ast.unparse(loop.target)} in [{ITEM}]][0]"
        text = f"{method}(_0, lambda {ITEM}: [_1 {each}, lambda {ITEM}: [_2 {each})"
        return call_at(text, node, self.visit(turns_of(loop.iter)), keep, self.visit(node.elt))

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        return self.over_turns("collect", node) or self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Name("sum"), [ast.ListComp() | ast.GeneratorExp() as terms], []) if (
                call := self.over_turns("add_up", terms)
            ):
                call.args.append(node.func)
                return call
        self.generic_visit(node)
        if is_plain_call(node, BUILTINS):
            node.func, node.args = call_at("call()", node).func, [node.func, *node.args]
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        is_plain = isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple)
        if is_plain or not isinstance(node.ctx, ast.Load):
            return node
        return call_at("subscript(_0, _1)", node, node.value, node.slice)

    def condition(self, test: ast.expr) -> Any:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return call_at("negate(_0)", test, self.condition(operand))
            case ast.Compare(_, [_, _], [middle, _]) if has_no_call(middle):
                return self.condition(
                    ast.copy_location(ast.BoolOp(ast.And(), [*conjuncts(test)]), test)
                )
            case ast.BoolOp(operator, [first, *others]) if can_defer(*others):
                joined, method = self.condition(first), {ast.And: "both", ast.Or: "either"}
                for other in map(self.condition, others):
                    text = f"{method[type(operator)]}(_0, lambda: _1)"
                    joined = call_at(text, test, joined, other)
                return joined
        return test

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        if not can_defer(node.body, node.orelse):
            return node
        operands = self.condition(node.test), node.body, node.orelse
        return call_at("choose(_0, lambda: _1, lambda: _2)", node, *operands)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        message = str(node.msg.value) if isinstance(node.msg, ast.Constant) else ast.unparse(node)
        tests = map(self.condition, conjuncts(self.visit(node.test)))
        calls = [call_at(f"holds(_0, {message!r})", node, test) for test in tests]
        node.test = ast.copy_location(ast.BoolOp(ast.And(), calls), node) if calls[1:] else calls[0]
        return node

    def visit_If(self, node: ast.If) -> Any:
        for body, check in ((node.body, "fails"), (node.orelse, "holds")):
            if always_raises(body):
                text = f"{check}(_0, {ast.unparse(body[-1])!r})"
                node.test = call_at(text, node, self.condition(node.test))
                return self.generic_visit(node)
        names = tuple(dict.fromkeys(assigned_names(node.body + node.orelse)))
        self.generic_visit(node)
        self.count += 1
        way = f"_way_{self.count}"
        text = BRANCH.format(ways=WAYS, way=way, names=names)
        (branch,) = parse_at(text, node, self.condition(node.test))
        first, _, restore, second, _, merge = branch.body
        first.body, second.body = node.body, node.orelse or second.body
        for update in (restore, merge):
            update.body += parse_at("".join(UPDATE.format(name=n, way=way) for n in names), node)
        return branch


def words_of(code: CodeType) -> set[Any]:
    """Its names and numbers, which tell whether a file has changed since Python read it."""
    codes = list(nested_code(code))
    words = {word for each in codes for word in each.co_names + each.co_varnames}
    return words | {c for each in codes for c in each.co_consts if type(c) in (int, float)}


def rewritten(code: CodeType) -> CodeType | None:
    """None without its source. The whole file is compiled, for the same closure and private names."""
    place = (code.co_name, code.co_firstlineno)

    def compiled(tree: ast.Module) -> CodeType | None:
        whole = compile(tree, code.co_filename, "exec", dont_inherit=True)
        return next((c for c in nested_code(whole) if (c.co_name, c.co_firstlineno) == place), None)

    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if not (fresh := compiled(tree)) or not words_of(fresh) <= words_of(code):
            return None
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                start = [*getattr(node, "decorator_list", ()), node][0].lineno
                if (getattr(node, "name", "<lambda>"), start) == place:
                    Rewriter().visit(node)
                    break
        result = compiled(tree)
    except SyntaxError:
        return None
    return result if result and result.co_freevars == code.co_freevars else None


@contextlib.contextmanager
def deciding(
    functions: Iterable[FunctionType], branching: Collection[CodeType], ways: object
) -> Iterator[None]:
    """Meanwhile, `ways` decides the conditions of those functions that hold `branching` code."""
    with contextlib.ExitStack() as stack:
        for function in dict.fromkeys(functions) if branching else ():
            code, namespace = function.__code__, function.__globals__
            if any(each in branching for each in nested_code(code)) and (new := rewritten(code)):
                stack.callback(setattr, function, "__code__", code)
                function.__code__ = new
                if WAYS not in namespace:
                    namespace[WAYS] = ways
                    stack.callback(namespace.pop, WAYS)
        yield
