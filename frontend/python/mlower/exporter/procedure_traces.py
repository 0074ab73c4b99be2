"""Traces each entry and the training step by itself, and writes it as statements of the root."""

import ast
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlower.exporter.arguments import Arguments
from mlower.exporter.batches import output_rows
from mlower.exporter.calling import Tensors
from mlower.exporter.forwards import Forward, Gatherer
from mlower.exporter.marks import Moment
from mlower.exporter.procedures import line_of
from mlower.exporter.reader import Members
from mlower.exporter.recording import Recorder
from mlower.exporter.repeats import check_repeats
from mlower.exporter.scorers import as_score
from mlower.exporter.snapshot import Snapshot
from mlower.exporter.statements import Printed, Statement, print_statements
from mlower.exporter.step_optimizers import following_optimizers
from mlower.exporter.steps import FORWARD, Flow
from mlower.exporter.trace import Trace, Tracer
from mlower.exporter.tree import Place
from mlower.exporter.variables import Variable
from mlower.exporter.writer import Writer
from mlower.exporter.written_step import Gradients


class EntryRecorder(Recorder):
    """Its arguments' convention is the entry."""

    has_both_modes = False

    def results(self, inputs: Tensors) -> Tensors:
        return self.arguments.convention.run(self.arguments.model, inputs)

    def call(
        self, training: bool, inputs: Tensors, before: Snapshot, renewed: Mapping[Variable, Any]
    ) -> Snapshot:
        frozen = set(self.frozen)
        self.record.marks.add(Moment.INPUTS, training, (inputs, renewed))
        self.record.rows = {} if self.sizes else output_rows(inputs, {})
        results = self.results(inputs)
        self.record.outputs = list(results)
        after = self.finish(FORWARD, results, before)
        self.note_freezing(frozen, after)
        return after


class StepRecorder(EntryRecorder):
    def results(self, inputs: Tensors) -> Tensors:
        arguments = self.arguments
        targets = {
            name: self.make_target(name, example) for name, example in arguments.targets.items()
        }
        self.record.marks.add(Moment.TARGETS, None, targets)
        gradients = Gradients(self.watcher, {id(v.tensor): t for v, t in self.first.items()})
        optimizers = arguments.optimizers, arguments.optimizer_names
        with following_optimizers(gradients, *optimizers), gradients:
            scalars = arguments.take_step(inputs | targets)
        return {
            name: as_score(name, value, arguments.train_step) for name, value in scalars.items()
        }


class FixedBatch(Exception):
    """The training step works at the example's batch size alone, and so the whole export does."""


@dataclass
class Procedure:
    name: str | None  # of an entry; None for the training step
    trace: Trace
    flow: Flow = dataclasses.field(init=False)
    body: list[Printed] = dataclasses.field(init=False)

    @property
    def trains(self) -> bool:
        return self.name is None


def batch_of(arguments: Arguments) -> int | None:
    return next((len(each) for each in arguments.inputs.values() if each.dim()), None)


def trace_procedures(tracer: Tracer, forward: Trace) -> list[Procedure]:
    """The first axis of an entry follows the batch if it has that size, and the trace lets it."""
    arguments, procedures = tracer.arguments, []
    is_fixed = not any(forward.follows_batch.values())
    for name, entry in arguments.entries.items():
        own = dataclasses.replace(arguments, convention=entry)
        own.fixes_batch = is_fixed or batch_of(own) != batch_of(arguments)
        (trace,) = dataclasses.replace(tracer, arguments=own, kind=EntryRecorder).in_modes([False])
        procedures.append(Procedure(name, trace))
    if arguments.train_step:
        own = dataclasses.replace(arguments, fixes_batch=is_fixed)
        (trace,) = dataclasses.replace(tracer, arguments=own, kind=StepRecorder).in_modes([True])
        if trace.follows_batch != forward.follows_batch:
            raise FixedBatch
        procedures.append(Procedure(None, trace))
    for procedure in procedures:
        check_repeats([procedure.trace])
    return procedures


class ProcedureWriter:
    """
    A procedure calls a module where that reads as the module's forward does in its mode, or gives
    the module its first forward. Otherwise the module's steps are written out in the procedure.
    """

    def __init__(
        self, arguments: Arguments, root: Place, members: Members, procedures: Sequence[Procedure]
    ) -> None:
        self.arguments, self.root, self.members = arguments, root, members
        self.procedures = procedures

    def write_all(self, training: Gatherer, evaluation: Gatherer) -> None:
        for procedure in self.procedures:
            self.write(procedure, training, evaluation)

    def gather(self, flow: Flow, known: dict[int, Forward], other: Gatherer) -> Gatherer:
        """`known` has the forwards of this mode, and gains the new ones."""
        inlined = set(other.inlined)
        while True:
            count = len(inlined)
            gatherer = Gatherer(flow, self.members, inlined, known)
            pairs = ((k, v, other.forwards.get(k, v)) for k, v in gatherer.forwards.items())
            inlined |= {key for key, ours, theirs in pairs if ours.inputs != theirs.inputs}
            if len(inlined) == count:
                known |= gatherer.forwards
                return gatherer

    def write(self, procedure: Procedure, training: Gatherer, evaluation: Gatherer) -> None:
        ours, other = (training, evaluation) if procedure.trains else (evaluation, training)
        flow, entries = procedure.flow, self.arguments.entries
        part = self.gather(flow, ours.forwards, other).parts[FORWARD]
        function = entries[procedure.name].function if procedure.name else self.arguments.train_step
        writer = Writer(self.root, part.steps, part.results, line_of(function))
        writer.names = {value: value.name for value in flow.inputs + flow.targets}
        writer.reserved.update(writer.names.values())
        if procedure.trains:
            writer.reserved.update(["step", *filter(None, self.arguments.optimizer_names)])
        body = writer.write(part.steps, part.results) or [Statement(ast.Pass(), writer.line)]
        if procedure.trains:
            name_scalars(body[-1].tree, procedure.trace.record.outputs)
        procedure.body = print_statements(body)


def name_scalars(tree: ast.stmt, names: Sequence[str]) -> None:
    """`return a, b` becomes `return {'loss': a, 'other': b}`."""
    assert isinstance(tree, ast.Return)
    if isinstance(tree.value, ast.Tuple):
        tree.value = ast.Dict([ast.Constant(name) for name in names], tree.value.elts)
