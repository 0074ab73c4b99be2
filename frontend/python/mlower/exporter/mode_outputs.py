"""Names forward's results in each mode, and finds out whether the two modes return alike."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from mlower.errors import ExportError
from mlower.exporter.calling import Tensors, is_dataclass, leaves, name_results

Names = Sequence[str] | None


def fitting_names(result: Any, names: Names) -> Names:
    """Those that this result has: by key, or else the first so many. Further values get numbers."""
    with contextlib.suppress(ExportError):
        name_results(result, names)
        return names
    if not names:
        return names
    fields = vars(result) if is_dataclass(result) else getattr(result, "_asdict", dict)()
    keyed = result if isinstance(result, Mapping) else fields
    present = [name for name in names if keyed.get(name) is not None]
    if present or isinstance(result, Mapping):
        return present
    count = len(leaves(result))
    return [*names, *(f"output_{i}" for i in range(len(names), count))][:count]


@dataclasses.dataclass
class Returned:
    """What forward returns in one mode."""

    names: Names  # for `name_results`
    outputs: list[str]
    scalars: set[str]


class ModesDiffer(Exception):
    def __init__(self, training: Returned, evaluation: Returned) -> None:
        self.training, self.evaluation = training, evaluation

    @property
    def training_only(self) -> set[str]:
        """A scalar in place of a larger output is another value: a loss in place of logits."""
        missing = set(self.training.outputs) - set(self.evaluation.outputs)
        return missing | (self.training.scalars - self.evaluation.scalars)


@dataclasses.dataclass
class ModeOutputs:
    training: Returned | None = None  # which is traced first

    def name(self, result: Any, names: Names, training: bool) -> tuple[Tensors, bool]:
        """The outputs, and whether they are all of `names`. If not, evaluation is sure to raise."""
        fitting = fitting_names(result, names)
        outputs = name_results(result, fitting)
        scalars = {name for name, output in outputs.items() if output.dim() == 0}
        returned = Returned(fitting, list(outputs), scalars)
        if training:
            self.training = returned
            return outputs, fitting == names
        if self.training:
            modes = ModesDiffer(self.training, returned)
            if modes.training_only or self.training.outputs != returned.outputs:
                raise modes
        return name_results(result, names), True
