"""Runs `torch.export` on a recorder, once for training and once for evaluation."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from mlower.errors import ExportError
from mlower.exporter.arguments import Arguments
from mlower.exporter.batches import batch_symbol, takes_usual_batches
from mlower.exporter.calling import Tensors
from mlower.exporter.graph import flat_graph, storage_of, written_nodes
from mlower.exporter.marks import MARK
from mlower.exporter.mode_outputs import ModesDiffer
from mlower.exporter.questions import Undecided
from mlower.exporter.recording import AliasesPart, Record, Recorder
from mlower.exporter.sizes import Assumed, name_symbols
from mlower.exporter.source import raising_code, raising_line
from mlower.exporter.tree import Place
from mlower.exporter.variables import Variable

LONGEST_REASON = 300
UNLIKELY_SEED = 0x6D6C6F776572  # so that a seed that forward sets shows as a change


@dataclass
class Trace:
    graph: Any
    record: Record
    inputs: Tensors  # as they were traced, with symbolic sizes

    @property
    def follows_batch(self) -> dict[str, bool]:
        return {
            name: bool(self.record.rows) and batch_symbol(tensor) is not None
            for name, tensor in self.inputs.items()
        }

    @functools.cached_property
    def written_storages(self) -> set[int | None]:
        return {storage_of(operand) for node in self.graph.nodes for operand in written_nodes(node)}

    @property
    def written_variables(self) -> set[Variable]:
        _, nodes = self.record.marks.read(next(n for n in self.graph.nodes if n.target is MARK))
        return {v for v, node in nodes.items() if storage_of(node) in self.written_storages}


class Harness(nn.Module):
    """The tracer sees no module or parameter of the user's, only tensors that are passed in."""

    def __init__(self, run: Callable[..., None]) -> None:
        super().__init__()
        self.run = run

    def forward(self, inputs: Tensors, variables: Sequence[torch.Tensor]) -> tuple[()]:
        self.run(inputs, variables)
        return ()


def explain(error: Exception) -> ExportError:
    line = raising_line(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return Undecided(
            "this depends on a tensor's contents, which may decide an `if` or a `range` in a source "
            "file, but no `while` or rank; use `torch.where` or `masked_fill`",
            line,
            raising_code(error),
        )
    summary = str(error).strip().partition("\n")[0][:LONGEST_REASON].rstrip(".")
    cure = "see that the model runs on the examples, in training and evaluation mode"
    if summary.startswith("unhashable type") and "Sym" in summary:
        reason = "a number from a tensor's contents or a size that varies cannot be a key"
        return ExportError(f"{reason}; index a list or an `nn.ModuleList` with it", line)
    return ExportError(f"tracing failed with {type(error).__name__}: {summary}; {cure}", line)


@contextlib.contextmanager
def tracing(is_size_oblivious: bool) -> Iterator[None]:
    # The pass that adds the tracer's own assertions drops each `.item()` that only a mark reads.
    without_assertions = mock.patch("torch._export.utils.insert_deferred_runtime_asserts")
    # By default, the tracer takes a size of 1 for a constant.
    with torch.random.fork_rng([]), shape_config.patch(backed_size_oblivious=is_size_oblivious):
        torch.default_generator.manual_seed(UNLIKELY_SEED)
        try:
            with torch.inference_mode(False), torch.enable_grad(), without_assertions:
                yield
        except (ExportError, AliasesPart, ModesDiffer):
            raise
        except Exception as error:
            raise explain(error) from None


@dataclass
class Tracer:
    arguments: Arguments
    root: Place
    variables: Sequence[Variable]
    kind: type[Recorder] = Recorder

    def run(self, training: bool, batch: int | None) -> Trace:
        """Again for each place that proves to ask what only the run can tell."""
        questions = self.arguments.questions
        while True:
            known = questions.count
            try:
                return self.attempt(training, batch)
            except ExportError as error:
                if isinstance(error, Undecided) and error.code:
                    questions.functions.add(error.code)
                questions.is_size_oblivious |= isinstance(error, Assumed)
                if questions.count == known and not questions.give_up_on_one():
                    raise

    def attempt(self, training: bool, batch: int | None) -> Trace:
        """`batch`, unless it is None, is the size of the first axes that are left symbolic."""
        recorder, traced = self.kind(self.arguments, self.root, self.variables), {}
        sizes, examples = self.arguments.sizes, self.arguments.inputs

        def record(inputs: Tensors, variables: Sequence[torch.Tensor]) -> None:
            if sizes:
                recorder.sizes = name_symbols(inputs)
                inputs = sizes.make_inputs(examples, recorder.sizes)
            traced.update(inputs)
            recorder.run(training, inputs, variables)

        with tracing(batch == 1 or self.arguments.questions.is_size_oblivious):
            inputs = sizes.rulers() if sizes else sizes.make_inputs(examples, {})
            axes = {
                k: {0: torch.export.Dim.AUTO} if sizes or v.shape[:1] == (batch,) else {}
                for k, v in inputs.items()
            }
            variables = [variable.example() for variable in self.variables if not variable.base]
            shapes = (axes, [None] * len(variables))
            program = torch.export.export(
                Harness(record), (inputs, variables), dynamic_shapes=shapes, strict=False
            )
        sizes.check_assumptions(recorder.sizes)
        return Trace(flat_graph(program), recorder.record, traced)

    def in_modes(self, modes: Sequence[bool]) -> list[Trace]:
        """For any batch size, unless the model depends on it."""
        batch = next((len(each) for each in self.arguments.inputs.values() if each.dim()), None)
        batch = None if self.arguments.fixes_batch else batch
        if batch is None:
            return [self.run(training, None) for training in modes]
        traces: list[Trace] = []
        with contextlib.suppress(ExportError):
            for training in modes:
                traces.append(trace := self.run(training, batch))
                if (
                    not takes_usual_batches(trace.inputs)
                    or trace.follows_batch != traces[0].follows_batch
                ):
                    break
            else:
                return traces
        return [self.run(training, None) for training in modes]
