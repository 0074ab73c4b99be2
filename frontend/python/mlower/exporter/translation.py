"""From a model to the description's modules, loss and metrics: traces it, and reads the traces."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from mlower.errors import ExportError
from mlower.exporter.arguments import Arguments
from mlower.exporter.batches import batch_limits
from mlower.exporter.carrying import Carrier, read_by
from mlower.exporter.forwards import write_bodies
from mlower.exporter.literals import BATCH
from mlower.exporter.modules import Json, ModuleWriter
from mlower.exporter.procedure_traces import (
    FixedBatch,
    Procedure,
    ProcedureWriter,
    trace_procedures,
)
from mlower.exporter.reader import Reader
from mlower.exporter.recording import AliasesPart, look_at
from mlower.exporter.repeats import check_repeats
from mlower.exporter.scorers import attribute_names
from mlower.exporter.snapshot import Keys, Snapshot
from mlower.exporter.state import Homes, check_sharing, overlapping
from mlower.exporter.statements import Printed, print_statements
from mlower.exporter.steps import FORWARD, Flow, Role, Step, Value
from mlower.exporter.trace import Trace, Tracer
from mlower.exporter.tree import Kind, Path, Place, read_tree
from mlower.exporter.variables import Variable, read_variables
from mlower.exporter.written_step import StepReader

ONLY_EVALUATION = "assert not self.training, 'this model was exported for evaluation mode alone'"
BATCH_LIMIT = (
    "assert {}, 'the model acts otherwise at this batch size; export it with such a batch'"
)


class NotBuiltIn(Exception):
    """These layers, which were traced as built-in ones, have to be written out."""

    def __init__(self, paths: Collection[Path]) -> None:
        self.paths = paths


@dataclass
class Translation:
    root: Place
    trace: Trace  # of any mode, for its outputs and sizes
    model: Json  # `modules` and `model`
    scorers: dict[str, list[Printed]]  # those that were functions
    procedures: list[Procedure]
    has_conditions: bool  # on data
    outside: list[str]  # the parameters that are written, and are not the model's


@dataclass
class Lessons:
    """What an earlier attempt has found out."""

    apart: set[Keys] = field(default_factory=set)  # see `AliasesPart`
    own: set[Path] = field(default_factory=set)  # see `NotBuiltIn`


def trace_modes(tracer: Tracer) -> list[Trace]:
    """Training, then evaluation. A model with no loss need only trace in evaluation mode."""
    arguments = tracer.arguments
    if arguments.mode_outputs and not arguments.cache:
        try:
            traces = tracer.in_modes((True, False))
            if traces[0].record.outputs == traces[1].record.outputs:  # or else there is no loss
                check_repeats(traces)
                return traces
        except ExportError:
            if arguments.loss is not None:
                raise
    traces = tracer.in_modes((False,))
    check_repeats(traces)
    return traces


def member_values(root: Place, variables: Sequence[Variable]) -> dict[Variable | int, Value]:
    members: dict[Variable | int, Value] = {
        each: Value(each.short_name, list(each.paths)) for each in variables
    }
    for place in root.walk():
        value = members.setdefault(
            id(place.holder), Value(place.path[-1] if place.path else "model")
        )
        value.paths.append(place.path)
    return members


def is_one_call(flow: Flow) -> bool:
    """Whether forward only passes its inputs to the root, which is a built-in layer."""
    part = flow.parts[FORWARD]
    return [(step.inputs[1:], step.outputs[: len(part.results)]) for step in part.steps] == [
        (flow.inputs, part.results)
    ] and part.steps[0].inputs[0].paths == [()]


class Translator:
    def __init__(self, arguments: Arguments, snapshot: Snapshot, lessons: Lessons) -> None:
        self.arguments, self.snapshot = arguments, snapshot
        self.root = read_tree(arguments.model)
        for place in self.root.walk():
            if place.path in lessons.own:
                place.kind = Kind.OWN
        self.variables = read_variables(self.root, snapshot, lessons.apart)
        self.members = member_values(self.root, self.variables)
        self.trace()

    def trace(self) -> None:
        """Again, if Python has read the contents of a variable that then proves to change."""
        tracer = Tracer(self.arguments, self.root, self.variables)
        self.traces = trace_modes(tracer)
        self.procedures = trace_procedures(tracer, self.traces[0])
        self.all_traces = self.traces + [each.trace for each in self.procedures]
        self.written = set().union(*(trace.written_variables for trace in self.all_traces))
        self.assigned = set().union(*(trace.record.assigned for trace in self.all_traces))
        constants = set().union(*(trace.record.constants for trace in self.all_traces))
        if mistaken := constants & (self.written | self.assigned):
            for variable in mistaken:
                variable.may_be_constant = False
            self.trace()

    def check_written_layers(self) -> None:
        """A frozen parameter that forward writes is declared as a buffer, which takes a module."""
        frozen = {id(v.tensor) for v in self.written if not v.is_trainable}
        places = [place for place in self.root.walk() if place.kind is Kind.BUILT_IN]
        if paths := [
            p.path for p in places if frozen & set(map(id, p.named("parameters").values()))
        ]:
            raise NotBuiltIn(paths)

    def declare_state(self, flows: Sequence[Flow]) -> set[Value]:
        """Returns the values of the variables that outlive a call in the description."""
        read = read_by([part for flow in flows for part in flow.parts.values()])
        homes, named = Homes(self.root, self.snapshot), attribute_names(self.arguments)
        used = [
            each
            for each in self.variables
            if self.members[each] in read
            or (each not in self.assigned and named & {name for _, name in homes.attributes(each)})
        ]
        trains = bool(self.arguments.optimizers)
        changed = self.written | {each for each in self.variables if each.is_trainable and trains}
        aliases = [pair for trace in self.all_traces for pair in trace.record.aliases]
        check_sharing(overlapping(self.variables) + aliases, changed, set(used), self.snapshot)
        for variable in used:
            if not variable.paths:
                changes = variable in self.written or variable in self.assigned
                homes.declare(variable, self.members[variable], changes)
        return read | {self.members[each] for each in self.variables if each.paths}

    def needs_own_root(self, flows: Sequence[Flow], shared: Sequence[object]) -> bool:
        root, record = self.root, self.traces[0].record
        if root.kind is Kind.BUILT_IN:
            examples = self.arguments.convention.examples
            is_plain = examples.keys() == self.arguments.inputs.keys() and all(
                map(is_one_call, flows)
            )
        else:
            is_plain = record.returns_as_is and not root.buffers
        return bool(shared or root.state or root.functions or not is_plain)

    def limit_batch(self, flows: Sequence[Flow]) -> bool:
        """Asserts what the traces have assumed of the batch size. Whether there is any such."""
        traces = [trace for trace in self.all_traces if trace.record.rows]
        limits = dict.fromkeys(limit for trace in traces for limit in batch_limits(trace.inputs))
        limits |= {f"{BATCH} > 1": None for trace in traces if trace.record.excludes_one}
        for flow in flows:
            steps = [Step(BATCH_LIMIT.format(limit), [], has_effect=True) for limit in limits]
            flow.parts[FORWARD].steps[:0] = steps
        return bool(limits)

    def translate(self) -> Translation:
        self.check_written_layers()
        root, outputs = self.root, self.traces[0].record.outputs
        flows = [Reader(trace, root, self.members).read() for trace in self.traces]
        for each in self.procedures:
            each.flow = StepReader(each.trace, root, self.members).read()
        all_flows = flows + [each.flow for each in self.procedures]
        lasting = self.declare_state(all_flows)
        for flow, trace in zip(all_flows, self.all_traces, strict=True):
            Carrier(root, self.members[id(root.holder)], flow, trace.record.outputs).finish(lasting)
        if len(flows) == 1 and root.kind is not Kind.BUILT_IN:
            flows[0].parts[FORWARD].steps.insert(0, Step(ONLY_EVALUATION, [], has_effect=True))
        limits = self.limit_batch(flows)
        shared = [paths for each in self.variables if len(paths := self.members[each].paths) > 1]
        if limits or self.needs_own_root(flows, shared):
            if root.kind is Kind.BUILT_IN:
                raise NotBuiltIn([()])
            root.kind = Kind.OWN
        forwards, scorers = write_bodies(
            root,
            flows,
            self.members,
            outputs,
            ProcedureWriter(self.arguments, root, self.members, self.procedures).write_all,
        )

        used = {path for flow in all_flows for value in flow.used for path in value.paths}
        used |= {
            call.place.path for flow in all_flows for step in flow.steps for call in step.calls
        }
        written = {id(variable.tensor) for variable in self.written}
        writer = ModuleWriter(forwards, used, self.traces[0].record.held, written, shared)
        layer = writer.layer(root)
        model = ({"modules": writer.modules} if writer.modules else {}) | {"model": layer}
        printed = {name: print_statements(body) for name, body in scorers.items()}
        has_conditions = any(step.role is Role.IF for flow in flows for step in flow.steps)
        outside = [
            v.name
            for v in self.variables
            if v in self.written and not v.paths and isinstance(v.tensor, nn.Parameter)
        ]
        return Translation(
            root, self.traces[0], model, printed, self.procedures, has_conditions, outside
        )


def translate(arguments: Arguments) -> Translation:
    """Each failed attempt adds to the lessons, of which there are only so many."""
    snapshot, lessons = look_at(arguments), Lessons(own={()} if arguments.lent else set())
    while True:
        try:
            return Translator(arguments, snapshot, lessons).translate()
        except AliasesPart as parting:
            if parting.slots <= lessons.apart:
                parting.change.refuse("whose other names cannot be told apart")
            lessons.apart |= parting.slots
        except FixedBatch:
            arguments = replace(arguments, fixes_batch=True)
        except NotBuiltIn as layers:
            lessons.own.update(layers.paths)
