"""
What runs inside the tracer: forward, then the loss and the metrics that are functions.

Each variable's slots hold a traced tensor meanwhile. Snapshots before and after show what the
code assigned to them, and what else it changed. After any other change the model is called again,
so that `repeats.py` can tell a cache, which does no harm, from state that a description would lose.
"""

import collections
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from mlower.errors import ExportError, Line
from mlower.exporter.arguments import LOSS, Arguments
from mlower.exporter.batches import example_size, output_rows
from mlower.exporter.calling import Tensors, is_flat, name_results
from mlower.exporter.checkpoints import marking_checkpoints
from mlower.exporter.constants import Constants
from mlower.exporter.gradients import trace_hook, tracing_functions
from mlower.exporter.graph import storage_id, untraced
from mlower.exporter.holders import RANDOM_GENERATORS
from mlower.exporter.interception import Interceptor, OneDevice
from mlower.exporter.marks import Marks, Moment
from mlower.exporter.modes import held_in_evaluation, set_mode
from mlower.exporter.packing import taking_packed_sequences
from mlower.exporter.patches import patched
from mlower.exporter.questions import noticing, noticing_one, raising_swallowed_errors
from mlower.exporter.rewriting import deciding
from mlower.exporter.scorers import as_score, find_notes
from mlower.exporter.snapshot import GENERATORS, Keys, Snapshot, put, spell_keys
from mlower.exporter.source import definition_line, user_line
from mlower.exporter.steps import FORWARD
from mlower.exporter.tree import Place
from mlower.exporter.variables import Variable
from mlower.exporter.watching import Watcher
from mlower.exporter.ways import Ways

CPU = torch.device("cpu")


class AliasesPart(Exception):
    """Forward assigns to some names of a tensor, and not to others. These need variables apart."""

    def __init__(self, slots: Iterable[Keys], change: "Change") -> None:
        self.slots, self.change = set(slots), change


@dataclass
class Change:
    """Of something in Python that is no variable."""

    name: str
    line: Line | None

    def refuse(self, consequence: str) -> NoReturn:
        cure = "keep it in a buffer that `__init__` makes, with its final shape"
        raise ExportError(f"forward changes `{self.name}`, {consequence}; {cure}", self.line)


@dataclass
class Record:
    """What the calls showed, beside the graph."""

    marks: Marks = field(default_factory=Marks)
    outputs: list[str] = field(default_factory=list)
    returns_as_is: bool = True  # forward returns the outputs alone, in no dictionary or object
    rows: dict[int, Any] = field(default_factory=dict)  # see `output_rows`
    held: set[int] = field(default_factory=set)  # the ids of the modules that do not train
    assigned: set[Variable] = field(default_factory=set)
    constants: set[Variable] = field(default_factory=set)  # those whose contents Python has read
    change: Change | None = None  # the first
    aliases: list[tuple[Variable, Variable]] = field(default_factory=list)  # made by assignments
    excludes_one: bool = False  # the code acts otherwise on a batch of 1

    def exclude_one(self) -> None:
        self.excludes_one = True


def look_at(arguments: Arguments) -> Snapshot:
    with untraced():
        return Snapshot([*arguments.code, *GENERATORS])


def has_same_type(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.dtype == new.dtype and [*map(example_size, old.shape)] == [
        *map(example_size, new.shape)
    ]


class Recorder:
    has_both_modes = True

    def __init__(self, arguments: Arguments, root: Place, variables: Sequence[Variable]) -> None:
        self.arguments, self.root, self.variables = arguments, root, variables
        self.record, self.held = Record(), held_in_evaluation(arguments.model)
        self.watcher = Watcher(self.record.marks, set())
        self.first: dict[Variable, torch.Tensor] = {}  # what each holds when a call starts
        self.present: dict[Variable, torch.Tensor] = {}
        self.has_changed = False  # anything in Python, beside assignments to variables
        self.frozen: set[int] = set()
        self.sizes: dict[str, torch.SymInt] = {}  # the symbols of `dynamic_shapes`

    def run(self, training: bool, inputs: Tensors, tensors: Sequence[torch.Tensor]) -> None:
        """`tensors` stand for the variables that are no views."""
        start = look_at(self.arguments)
        self.first = dict(zip((v for v in self.variables if not v.base), tensors, strict=True))
        self.record.marks.add(Moment.VARIABLES, None, self.first)
        self.first |= {v: v.view(self.first[v.base]) for v in self.variables if v.base}
        for variable, tensor in self.first.items():  # Programs hang flags on their parameters.
            vars(tensor).update(vars(variable.tensor) | vars(tensor))
        stand_ins = {id(variable.tensor): tensor for variable, tensor in self.first.items()}
        constants = Constants(self.first, self.record.constants)
        interceptor = Interceptor(
            self.watcher, constants, stand_ins, self.arguments.needs_gradients
        )
        self.frozen = interceptor.frozen
        with contextlib.ExitStack() as stack:
            stack.callback(start.restore)
            self.install(start, self.first)
            stack.enter_context(taking_packed_sequences(self.watcher))
            self.watcher.watch(self.root)
            functions, questions = start.functions(), self.arguments.questions
            ways = Ways(
                self.record.marks, self.arguments.code, questions, self.arguments.sizes, self.frozen
            )
            stack.enter_context(raising_swallowed_errors())
            stack.enter_context(noticing(questions, self.arguments.sizes))
            if not self.sizes:
                stack.enter_context(noticing_one(self.record.exclude_one))
            stack.enter_context(patched(functions))
            stack.enter_context(ways.tracing(functions))
            stack.enter_context(deciding(functions, questions.functions, ways))
            stack.enter_context(torch.fx.traceback.preserve_node_meta())
            stack.enter_context(interceptor)
            stack.enter_context(OneDevice(CPU))
            stack.enter_context(CPU)
            if self.arguments.needs_gradients:
                stack.enter_context(tracing_functions(self.watcher))
                stack.enter_context(marking_checkpoints(self.watcher))
                self.trace_parameter_hooks()
            self.call_until_settled(training, inputs)

    def install(self, snapshot: Snapshot, tensors: Mapping[Variable, torch.Tensor]) -> None:
        self.present |= tensors
        slots = snapshot.slots
        put((slots[keys], t) for v, t in tensors.items() for keys in v.slots if keys in slots)

    def trace_parameter_hooks(self) -> None:
        for variable, tensor in self.first.items():
            with untraced():
                hooks = variable.tensor._backward_hooks if variable.is_trainable else None
            for hook in (hooks or {}).values():
                self.watcher.hooked.add(id(tensor))
                trace_hook(self.watcher, tensor, hook)

    def set_mode(self, training: bool) -> None:
        """Which modules do not train is only known after `train()`, which a model may override."""
        modules = [p.holder for p in self.root.walk() if isinstance(p.holder, nn.Module)]
        set_mode(self.arguments.model, True, self.held)
        self.record.held = self.watcher.held = {id(each) for each in modules if not each.training}
        if not training:
            set_mode(self.arguments.model, False, self.held)
        self.watcher.training = training

    def call_until_settled(self, training: bool, inputs: Tensors) -> None:
        self.set_mode(training)
        after_first = self.call(training, inputs, look_at(self.arguments), {})
        if not self.has_changed:
            return
        after_second = self.call_again(training, inputs, after_first)
        if differences := after_first.differences(after_second):
            self.describe_change(differences, after_second).refuse("and does so at every call")
        if self.arguments.loss is not None and self.arguments.mode_outputs and self.has_both_modes:
            self.set_mode(not training)
            self.call_again(not training, inputs, look_at(self.arguments))

    def call_again(self, training: bool, inputs: Tensors, snapshot: Snapshot) -> Snapshot:
        """With new tensors for the inputs and for what was assigned, to tell them from the old."""
        renewed = {v: t.clone() for v, t in self.first.items() if self.present[v] is not t}
        self.install(snapshot, renewed)
        self.first |= renewed
        copies = {name: tensor.clone() for name, tensor in inputs.items()}
        return self.call(training, copies, look_at(self.arguments), renewed)

    def call(
        self, training: bool, inputs: Tensors, before: Snapshot, renewed: Mapping[Variable, Any]
    ) -> Snapshot:
        arguments, record, frozen = self.arguments, self.record, set(self.frozen)
        record.marks.add(Moment.INPUTS, training, (inputs, renewed))
        result = arguments.convention.call(arguments.model, inputs)
        outputs, can_score = self.name_outputs(result, training)
        if not record.outputs:
            record.outputs, record.returns_as_is = list(outputs), is_flat(result)
            record.rows = {} if self.sizes else output_rows(inputs, outputs)
        before = self.finish(FORWARD, outputs, before)

        targets = {
            name: self.make_target(name, example) for name, example in arguments.targets.items()
        }
        record.marks.add(Moment.TARGETS, None, targets)
        for name, scorer in arguments.scorers.items():
            if can_score and callable(scorer) and (name == LOSS or not training):
                score = arguments.score(scorer, arguments.model, inputs | targets, outputs)
                before = self.finish(name, {name: as_score(name, score, scorer)}, before)
        self.note_freezing(frozen, before)
        return before

    def name_outputs(self, result: Any, training: bool) -> tuple[Tensors, bool]:
        arguments, names = self.arguments, self.arguments.convention.outputs
        if arguments.loss is not None and arguments.mode_outputs:
            return arguments.mode_outputs.name(result, names, training)
        return name_results(result, names), True

    def note_freezing(self, earlier: set[int], snapshot: Snapshot) -> None:
        if self.frozen != earlier:
            self.note_change(Change("requires_grad", snapshot.line_of("requires_grad_")))

    def make_target(self, name: str, example: torch.Tensor) -> torch.Tensor:
        if self.sizes:
            shape = self.arguments.sizes.shape(name, example, self.sizes)
            return torch.empty(shape, dtype=example.dtype)
        rows = [self.record.rows.get(size, size) for size in example.shape[:1]]
        return torch.empty([*rows, *example.shape[1:]], dtype=example.dtype)

    def finish(self, name: str, results: Tensors, before: Snapshot) -> Snapshot:
        after = look_at(self.arguments)
        if differences := before.differences(after):
            self.refuse_randomness(differences, after)
            self.note_change(self.describe_change(differences, after))
        with untraced():
            assigned = self.take_assignments(after)
        notes = find_notes(self.arguments, self.root, before) if name == FORWARD else {}
        line = definition_line(self.arguments.scorers.get(name, self.arguments.model))
        self.record.marks.add(Moment.RESULTS, (name, line), (results, assigned, notes))
        return after

    def note_change(self, change: Change) -> None:
        self.has_changed, self.record.change = True, self.record.change or change

    def describe_change(self, differences: Sequence[Keys], snapshot: Snapshot) -> Change:
        names = spell_keys(differences[0])[1:]
        last = next((name for name in reversed(names) if name.isidentifier()), "")
        line = snapshot.line_of(last) or user_line([definition_line(self.arguments.model)])
        return Change(".".join(names[-4:]), line)

    def refuse_randomness(self, differences: Sequence[Keys], snapshot: Snapshot) -> None:
        for keys in differences:
            if isinstance(snapshot.objects.get(keys[:-1]), RANDOM_GENERATORS):
                names = [*reversed(spell_keys(keys[:-1])[1:]), "random", "manual_seed"]
                lines = [*map(snapshot.line_of, names), definition_line(self.arguments.model)]
                raise ExportError(
                    "forward uses a random generator that the trace cannot follow, so every call "
                    "would get the same numbers; draw them with PyTorch, as with `torch.rand`, "
                    "and set no seed there",
                    user_line(lines),
                )

    def take_assignments(self, after: Snapshot) -> dict[Variable, torch.Tensor]:
        assigned = {}
        for variable in self.variables:
            kept = (self.present[variable], variable.tensor)
            held = {
                keys: after.slots[keys].tensor for keys in variable.slots if keys in after.slots
            }
            new = {keys: t for keys, t in held.items() if all(t is not old for old in kept)}
            if new and self.is_assignment(variable, new, after):
                assigned[variable] = next(iter(new.values()))
        self.present |= assigned
        self.record.assigned.update(assigned)
        sharing = collections.defaultdict(list)
        for variable, tensor in self.present.items():
            sharing[storage_id(tensor)].append(variable)
        for variable, tensor in assigned.items():
            others = sharing[storage_id(tensor)]
            self.record.aliases += [(variable, other) for other in others if other is not variable]
        return assigned

    def is_assignment(
        self, variable: Variable, new: Mapping[Keys, torch.Tensor], after: Snapshot
    ) -> bool:
        """One of another shape counts as any other change in Python: it may be a cache."""
        tensor = next(iter(new.values()))
        if isinstance(variable.tensor, nn.Parameter) and variable.paths:
            self.describe_change([*new], after).refuse("which is a parameter")
        if not variable.paths and not has_same_type(variable.tensor, tensor):
            self.note_change(self.describe_change([*new], after))
            return False
        views = [keys for other in self.variables if other.base is variable for keys in other.slots]
        is_whole = len(new) == len(variable.slots) and all(each is tensor for each in new.values())
        if variable.base or views or not is_whole:
            raise AliasesPart([*new, *views], self.describe_change([*new], after))
        return True
