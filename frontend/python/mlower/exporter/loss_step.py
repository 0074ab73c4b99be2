"""
Training for a forward that returns other values in training than in evaluation.

A description has one list of outputs, which is evaluation's. So forward in training mode, the loss
and the update become a `train_step`, and `loss` stays for `eval` if evaluation has all that it reads.
"""

import ast
import dataclasses
from typing import Any

from torch import nn

from mlower.errors import ExportError
from mlower.exporter.arguments import LOSS, Arguments, Scorer, signature_of
from mlower.exporter.calling import flatten, name_results
from mlower.exporter.literals import BATCH
from mlower.exporter.mode_outputs import ModesDiffer, Names
from mlower.exporter.scorers import as_score, run_text, text_nodes


class LossStep:
    def __init__(self, arguments: Arguments, names: Names) -> None:
        self.arguments, self.names = arguments, names
        self.forward = getattr(arguments.loss, "forward", arguments.loss)  # for `definition_line`

    def loss(self, given: dict[str, Any]) -> Any:
        arguments, model, tensors = self.arguments, self.arguments.model, flatten(given)
        outputs = name_results(arguments.convention.call(model, tensors), self.names)
        if callable(arguments.loss):
            return arguments.score(arguments.loss, model, tensors, outputs)
        assert arguments.loss is not None
        rows = next((each.shape[0] for each in tensors.values() if each.dim()), None)
        return run_text(arguments.loss, {BATCH: rows, "self": model, **tensors, **outputs})

    def __call__(self, /, **given: Any) -> Any:
        optimizers, limit = self.arguments.optimizers, self.arguments.clip_grad_norm
        loss = as_score(LOSS, self.loss(given), self.arguments.loss)
        for each in (self.arguments.model, *optimizers):
            each.zero_grad()
        loss.backward()
        if limit:
            groups = [group for each in optimizers for group in each.param_groups]
            nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], limit)
        for each in optimizers:
            each.step()
        return loss


def needed_among(loss: Scorer, names: set[str]) -> set[str]:
    """An argument with a default is not needed."""
    if not callable(loss):
        return names & {node.id for node in text_nodes(loss) if isinstance(node, ast.Name)}
    parameters = signature_of(loss).parameters.values()
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        return names
    return names & {each.name for each in parameters if each.default is each.empty}


def with_loss_step(arguments: Arguments, modes: ModesDiffer) -> tuple[Arguments, list[str]]:
    """With the warnings for the user."""
    assert arguments.loss is not None
    found = {*(modes.training.names or ()), *(modes.evaluation.names or ())}
    if unknown := [name for name in arguments.convention.outputs or () if name not in found]:
        raise ExportError(
            f"forward returns {modes.training.outputs} in training and {modes.evaluation.outputs} "
            f"in evaluation, and no `{unknown[0]}`; take it out of `outputs`"
        )
    convention = dataclasses.replace(arguments.convention, outputs=modes.evaluation.names)
    changed = dataclasses.replace(arguments, convention=convention, mode_outputs=None)
    if arguments.optimizers and not arguments.train_step:
        changed.train_step = LossStep(arguments, modes.training.names)
        changed.step_loss, changed.clip_grad_norm = arguments.loss, None
    if not (needed := needed_among(arguments.loss, modes.training_only)):
        return changed, []
    changed.loss = None
    return changed, [
        f"the loss reads `{min(needed)}`, which forward returns in training alone, so `eval` and "
        "validation have no loss; use `metrics`, or give that argument of the loss a default"
    ]
