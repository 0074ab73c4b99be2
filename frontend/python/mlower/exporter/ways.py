"""Traces both ways of a condition on data, one after the other, and merges what they leave."""

import contextlib
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NoReturn, Self
from unittest import mock

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
)

from mlower.errors import ExportError
from mlower.exporter.conversions import (
    TORCH_CHECK,
    as_int,
    call_builtin,
    follows_data,
    is_traced,
)
from mlower.exporter.graph import untraced
from mlower.exporter.holders import global_names
from mlower.exporter.loops import Loops, Turn
from mlower.exporter.marks import Marks, Moment
from mlower.exporter.merging import Pair, Unmergeable, stand_in
from mlower.exporter.partial_lists import Item, PartialList
from mlower.exporter.questions import Questions
from mlower.exporter.sizes import Sizes
from mlower.exporter.snapshot import Keys, Snapshot, put, spell_keys
from mlower.exporter.source import TORCH_FOLDER, current_line, raising_line

OfItem = Callable[[Any], Any]
TORCH_COND = torch.cond
SEQUENCES = (list, tuple, nn.ModuleList, nn.Sequential, nn.ParameterList)
ONE_KIND = "both ways must leave tensors of one rank and type, or numbers"


class Branch:
    """One `if`. It is open if data decide it. The rewritten code then takes its `variables`."""

    def __init__(
        self, ways: "Ways", test: Any, scope: Mapping[str, Any], names: Sequence[str]
    ) -> None:
        self.turn = test if isinstance(test, Turn) else None
        self.ways, self.names = ways, names
        self.condition = ways.decide(self.turn.is_taken if self.turn else test)
        self.is_open = not isinstance(self.condition, bool)
        self.takes_first = self.is_open or self.condition
        self.takes_second = self.is_open or not self.condition
        self.variables, self.line = self.named(scope), current_line()
        self.roots = [*ways.roots, dict(scope)]
        self.has_ended, self.annotation = not self.is_open, contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self.is_open:
            self.before, self.gradient_settings = self.look(), self.ways.gradient_settings()
            self.ways.marks.add(Moment.IF, None, self.condition)
            self.ways.open.append(self)
            self.annotation.callback(self.ways.open.pop)
            self.annotation.enter_context(torch.fx.traceback.annotate({"is_conditional": True}))
        return self

    def __exit__(self, kind: Any, *exception: object) -> None:
        self.annotation.close()
        if not (kind or self.has_ended):
            self.refuse("is left early by `break`, `continue` or `return`")

    def refuse(self, cause: str) -> NoReturn:
        cure = "its ways may only compute, assign and write tensors"
        raise ExportError(f"this condition depends on data, and {cause}; {cure}", self.line)

    def named(self, scope: Mapping[str, Any]) -> dict[str, Any]:
        return {name: scope[name] for name in self.names if name in scope}

    def look(self) -> Snapshot:
        with untraced():
            return Snapshot(self.roots)

    def take_assignments(self) -> dict[Keys, torch.Tensor]:
        """The tensors that a way has put in attributes and containers, which it undoes."""
        after, old = self.look(), self.before.slots
        if differences := self.before.differences(after):
            self.refuse(f"changes `{'.'.join(spell_keys(differences[0])[1:][-4:])}`")
        if self.ways.gradient_settings() != self.gradient_settings:
            self.refuse("changes `requires_grad`, or whether gradients are enabled")
        self.before.restore()
        return {k: s.tensor for k, s in after.slots.items() if s.tensor is not old[k].tensor}

    def end_first(self, scope: Mapping[str, Any]) -> None:
        if self.is_open:
            self.first = self.named(scope), self.take_assignments()
            self.ways.marks.add(Moment.ELSE)

    def end_second(self, scope: Mapping[str, Any]) -> None:
        if not self.is_open:
            return
        (first, first_slots), second = self.first, self.named(scope)
        second_slots, slots, pairs = self.take_assignments(), self.before.slots, dict[Any, Pair]()
        for name in self.names:
            try:
                pairs[name] = Pair(*map(self.ways.as_partial, (first[name], second[name])))
            except (KeyError, Unmergeable):
                self.ways.lost[name] = self.line
        for keys in first_slots | second_slots:
            try:
                old = slots[keys].tensor
                pairs[keys] = Pair(first_slots.get(keys, old), second_slots.get(keys, old))
            except Unmergeable:
                self.refuse(f"gives `{spell_keys(keys)[-1]}` another rank or type")
        merged = self.merge(pairs)
        put((slots[keys], merged.pop(keys)) for keys in first_slots | second_slots)
        self.variables, self.has_ended = merged, True

    def merge(self, pairs: Mapping[Any, Pair]) -> dict[Any, Any]:
        """Names that both ways leave as aliases stay so."""
        leaves = [each for pair in pairs.values() for each in pair.differing.values()]
        distinct = {(id(a), id(b)): (a, b) for a, b in leaves}
        names = {
            (id(a), id(b)): key if isinstance(key, str) else "value"
            for key, pair in pairs.items()
            for a, b in pair.differing.values()
        }
        self.ways.marks.add(Moment.END_IF, list(names.values()), list(distinct.values()))
        results = {key: stand_in(*each) for key, each in distinct.items()}
        self.ways.marks.add(Moment.MERGED, None, list(results.values()))
        in_order = (results[id(a), id(b)] for a, b in leaves)
        return {key: pair.merged(in_order) for key, pair in pairs.items()}


class Ways:
    """What rewritten code calls. A condition is a bool, or else a traced tensor or number."""

    call = staticmethod(call_builtin)

    def __init__(
        self,
        marks: Marks,
        roots: Sequence[Any],
        questions: Questions,
        sizes: Sizes,
        frozen: set[int],
    ) -> None:
        self.marks, self.roots, self.questions, self.sizes = marks, roots, questions, sizes
        self.frozen = frozen  # the ids of the parameters that the traced code has frozen
        self.loops = Loops(sizes, self.holds)
        self.lost: dict[str, Any] = {}  # the variables that could not be merged, with the line
        self.open: list[Branch] = []  # from the outermost
        self.partial_lists: dict[int, PartialList] = {}  # by the id of the list that each was

    def gradient_settings(self) -> tuple[bool, set[int]]:
        return torch.is_grad_enabled(), set(self.frozen)

    def decide(self, test: Any) -> Any:
        if isinstance(test, torch.SymInt | torch.SymFloat):
            test = test != 0
        line = current_line() if isinstance(test, torch.SymBool) else None
        if line and self.questions.leave_open(self.sizes, test, line):
            return test
        try:
            return bool(test)
        except GuardOnDataDependentSymNode:
            if not (torch.is_tensor(test) or isinstance(test, torch.SymBool)):
                raise
            return test

    def collect(self, turns: Iterable[Turn], keep: OfItem, make: OfItem) -> Any:
        """`[make(item) for item in ... if keep(item)]`."""
        items: Any = []

        def when(test: Any, action: Callable[[], None]) -> None:
            with Branch(self, test, {"items": items, "keep": keep, "make": make}, []) as branch:
                if branch.takes_first:
                    action()
                branch.end_first({})
                branch.end_second({})

        def add(item: Any) -> None:
            nonlocal items
            items = self.append(items, make(item))

        def take(turn: Turn) -> None:
            when(keep(item := turn.item()), functools.partial(add, item))

        for turn in turns:
            when(turn, functools.partial(take, turn))
        return items

    def add_up(self, turns: Iterable[Turn], keep: OfItem, make: OfItem, function: Any) -> Any:
        """`sum(make(item) for item in ... if keep(item))`, if `function` is Python's own `sum`."""
        if function is not sum:
            return function(self.collect(turns, keep, make))

        def take(total: Any, item: Any) -> Any:
            return self.choose(keep(item), lambda: total + make(item), lambda: total)

        def add(total: Any, turn: Turn) -> Any:
            return self.choose(turn, lambda: take(total, turn.item()), lambda: total)

        return functools.reduce(add, turns, 0)

    def branch(self, test: Any, scope: Mapping[str, Any], names: Sequence[str]) -> Branch:
        return Branch(self, test, scope, names)

    def choose(self, test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
        with Branch(self, test, {"first": first, "second": second}, ["value"]) as branch:
            if not branch.is_open:
                return first() if branch.takes_first else second()
            branch.end_first({"value": first()})
            branch.end_second({"value": second()})
        if "value" not in branch.variables:
            raise ExportError(f"this condition depends on data, so {ONE_KIND}", branch.line)
        return branch.variables["value"]

    def subscript(self, items: Any, index: Any) -> Any:
        """`items[index]`. If data decide the index, each item is a way; for layers, each call is."""
        if not (isinstance(items, SEQUENCES) and is_traced(index)):
            return items[index]
        with contextlib.suppress(GuardOnDataDependentSymNode):
            return items[index]
        index, count = as_int(index), len(items)
        for test in (index >= -count, index < count):
            self.holds(test, f"the index is out of range for {count} items")

        def pick(use: Callable[[Any], Any], low: int = 0, high: int = count) -> Any:
            if (middle := (low + high) // 2) == low:
                return use(items[low])
            halves = lambda: pick(use, low, middle), lambda: pick(use, middle, high)
            return self.choose(index % count < middle, *halves)

        if all(map(callable, items)):
            return lambda *args, **kwargs: pick(lambda layer: layer(*args, **kwargs))
        return pick(lambda item: item)

    def as_partial(self, value: Any) -> Any:
        """What stands for a list that some way has appended to; any other value as it is."""
        return self.partial_lists.get(id(value), value)

    def make_partial(self, items: list[Any], at_front: bool) -> None:
        """If the list is older than an open condition, and only one variable holds it."""
        depth = next((i for i, b in enumerate(self.open) if id(items) in b.before.first_keys), None)
        if depth is None or id(items) in self.partial_lists or not all(map(torch.is_tensor, items)):
            return
        if sum(each is items for each in self.open[-1].before.objects.values()) == 1:
            inside = len(self.open) - depth
            self.partial_lists[id(items)] = PartialList(self.marks, items, depth, inside, at_front)

    def append(self, items: Any, item: Any, at_front: bool = False) -> Any:
        """`items.append(item)` or `items.insert(0, item)`. Gives what the variable is to hold."""
        if type(items) is list and torch.is_tensor(item):
            self.make_partial(items, at_front)
            items = self.as_partial(items)
        if isinstance(items, PartialList):
            inside = self.open[items.depth :]
            turn = inside[0].turn if len(inside) == 1 else None
            items.add(Item(item, not inside, turn), at_front)
        elif at_front:
            items.insert(0, item)
        else:
            items.append(item)
        return items

    def extend(self, items: Any, others: list[Any]) -> Any:
        """`items += others`."""
        if type(items) in (list, PartialList):
            return functools.reduce(self.append, others, items)
        return operator.iadd(items, others)

    def as_flag(self, test: Any) -> Any:
        condition = self.decide(test)
        return condition.bool().item() if torch.is_tensor(condition) else condition

    def negate(self, test: Any) -> Any:
        condition = self.decide(test)
        return condition.logical_not() if torch.is_tensor(condition) else torch.sym_not(condition)

    def both(self, test: Any, other: Callable[[], Any]) -> Any:
        return self.choose(test, lambda: self.as_flag(other()), lambda: False)

    def either(self, test: Any, other: Callable[[], Any]) -> Any:
        return self.choose(test, lambda: True, lambda: self.as_flag(other()))

    def holds(self, test: Any, message: str) -> bool:
        """An assertion on data is left to the description."""
        if isinstance(condition := self.decide(test), bool):
            return condition
        self.marks.add(Moment.ASSERT, message, condition)
        # What the tracer learns holds everywhere, so it may bound a loop.
        if follows_data(condition) and not self.open:
            TORCH_CHECK(condition)
        return True

    def fails(self, test: Any, message: str) -> bool:
        return not self.holds(self.negate(test), message)

    def cond(self, pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
        """`torch.cond` leaves a condition on a size to the run too."""
        test = (
            torch.scalar_tensor(pred, dtype=torch.bool) if isinstance(pred, torch.SymBool) else pred
        )
        return self.choose(test, lambda: true_fn(*operands), lambda: false_fn(*operands))

    def check(self, condition: Any, message: Any = None) -> None:
        """`torch._check`. Those that operations make, the compiler makes for itself."""
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        is_models = caller and not caller.f_code.co_filename.startswith(TORCH_FOLDER)
        if is_models and follows_data(condition):
            text = message() if callable(message) else message
            self.marks.add(Moment.ASSERT, str(text or "a `torch._check` failed"), condition)
        TORCH_CHECK(condition, message)

    @contextlib.contextmanager
    def tracing(self, functions: Sequence[FunctionType]) -> Iterator[None]:
        try:
            with (
                mock.patch.object(torch, "_check", self.check),
                replacing_cond(functions, self.cond),
            ):
                yield
        except NameError as error:
            name = next((k for k in re.findall(r"'(\w+)'", str(error)) if k in self.lost), None)
            if name is None:
                raise
            what = "what is returned" if name.startswith("_mlower") else f"`{name}`"
            reason = f"this condition depends on data, and {what} is needed after it, so {ONE_KIND}"
            raise ExportError(reason, self.lost[name] or raising_line(error)) from None


def plain_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
    """What `torch.cond` means. PyTorch's own compiles both functions, even in eager mode."""
    return true_fn(*operands) if pred else false_fn(*operands)


@contextlib.contextmanager
def replacing_cond(functions: Sequence[FunctionType], replacement: Any) -> Iterator[None]:
    """In `torch`, and where these functions have imported it by name."""
    places = [(vars(torch), "cond")]
    places += [(f.__globals__, name) for f in functions for name in global_names(f.__code__)]
    with contextlib.ExitStack() as stack:
        for namespace, name in places:
            if namespace.get(name) is TORCH_COND:
                stack.callback(namespace.__setitem__, name, TORCH_COND)
                namespace[name] = replacement
        yield
