"""Plays an episode in eager PyTorch."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mlower.exporter.arguments import LOSS, Arguments, Scorer
from mlower.exporter.calling import Tensors
from mlower.exporter.interception import OneDevice
from mlower.exporter.modes import held_in_evaluation, set_mode
from mlower.exporter.scorers import run_text
from mlower.exporter.verify.episode import (
    Call,
    Episode,
    Key,
    Kind,
    Record,
    change,
    recorded,
    sample,
)
from mlower.exporter.verify.randomness import FixedRandom
from mlower.exporter.verify.sandbox import Variation, WorkingCopies, sandbox
from mlower.exporter.verify.stepping import Stepper, stepping_within

CPU = torch.device("cpu")


class Rejected(Exception):
    """PyTorch raised in this call, or gave a number that is not finite."""

    def __init__(self, call: int, cause: Exception) -> None:
        super().__init__(call)
        self.call, self.cause = call, cause


def member_at(model: nn.Module, path: str) -> Any:
    """What a `state_dict` name leads to, through plain lists and dictionaries too; or None."""
    thing: Any = model
    for part in path.split(".") if path else ():
        if isinstance(thing, Mapping):
            thing = next((v for k, v in thing.items() if str(k).replace(".", "_") == part), None)
        elif isinstance(thing, list | tuple):
            thing = thing[int(part)] if part.isdigit() and int(part) < len(thing) else None
        else:
            thing = getattr(thing, part, None)
    return thing


class Eager:
    def __init__(self, arguments: Arguments, weights: Tensors, differentiates: bool) -> None:
        """A model that `differentiates` in forward needs gradients in evaluation mode too."""
        self.differentiates = differentiates
        self.arguments, self.model, self.weights = arguments, arguments.model, weights
        self.parameters = list({id(w): w for w in weights.values() if w.requires_grad}.values())
        self.copies = WorkingCopies()
        self.held = held_in_evaluation(self.model)

    def lent(self, variation: Variation) -> contextlib.AbstractContextManager[None]:
        return sandbox([*self.arguments.roots, self.weights], self.copies, variation)

    def play(self, episode: Episode, variation: Variation) -> Record:
        if self.arguments.train_step and any(
            c.trains and c.rate_scale is None for c in episode.calls
        ):
            self.play_once(episode, variation)
        return self.play_once(episode, variation)

    def play_once(self, episode: Episode, variation: Variation) -> Record:
        record: Record = {}
        last = len(episode.calls) - 1
        with self.lent(variation):
            kinds = self.weights_to_record(episode)
            start = {name: sample(self.present(name)) for name in kinds}
            for index, call in enumerate(episode.calls):
                batch = {name: variation.converted(each) for name, each in call.batch.items()}
                try:
                    if call.trains:
                        record[Key(index, Kind.LOSS)] = self.train(episode, index, batch)
                    elif call.scores:
                        record |= self.evaluate(episode, index, batch)
                    else:
                        for name, output in self.infer(call, batch).items():
                            record[Key(index, Kind.OUTPUT, name)] = recorded(output)
                except Exception as error:
                    raise Rejected(index, error) from None
            for name, kind in kinds.items():
                record[Key(last, kind, name)] = change(start[name], sample(self.present(name)))
        return record

    def weights_to_record(self, episode: Episode) -> dict[str, Kind]:
        """Last layers first, as backward goes, so that a wrong gradient is named where it starts."""
        trains = any(call.trains for call in episode.calls)
        if episode.calls[-1].scores:
            return {}
        return {
            name: Kind.UPDATE if weight.requires_grad else Kind.CHANGE
            for name, weight in reversed(self.weights.items())
            if trains or not weight.requires_grad
        }

    def present(self, name: str) -> torch.Tensor:
        """Forward may have assigned another tensor to a buffer."""
        found = member_at(self.model, name)
        return found if torch.is_tensor(found) else self.weights[name]

    @contextlib.contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        set_mode(self.model, training, self.held)
        with FixedRandom(), OneDevice(CPU), torch.set_grad_enabled(training or self.differentiates):
            yield

    def infer(self, call: Call, batch: Tensors, training: bool = False) -> Tensors:
        convention = self.arguments.entries[call.entry] if call.entry else self.arguments.convention
        with self.mode(training):
            return convention.run(self.model, batch)

    def scores(
        self, scorers: Sequence[Scorer | None], batch: Tensors, consts: Mapping[str, int]
    ) -> list[Any]:
        """Runs forward, and then each of these in turn."""
        outputs = self.arguments.convention.run(self.model, batch)
        names = {**consts, "self": self.model, **batch, **outputs}
        return [
            self.arguments.score(each, self.model, batch, outputs)
            if callable(each)
            else each and run_text(each, names)
            for each in scorers
        ]

    def evaluate(self, episode: Episode, index: int, batch: Tensors) -> Record:
        """A metric that is not finite is left out, as JSON has no such number."""
        metrics = self.arguments.metrics
        with self.mode(False):
            loss, *values = self.scores(
                [self.arguments.loss, *metrics.values()], batch, episode.consts
            )
        if loss is not None and not math.isfinite(loss):
            raise FloatingPointError("the loss is not finite")
        found = {Key(index, Kind.LOSS): loss} if loss is not None else {}
        found |= {Key(index, Kind.METRIC, k): v for k, v in zip(metrics, values, strict=True)}
        return {k: torch.tensor(float(v)).float() for k, v in found.items() if math.isfinite(v)}

    def train(self, episode: Episode, index: int, batch: Tensors) -> torch.Tensor:
        call, optimizers = episode.calls[index], self.arguments.optimizers
        if not episode.has_own_optimizers:
            optimizers = [torch.optim.SGD(self.parameters, lr=1)]
        elif any(each.trains for each in episode.calls[:index]):
            for scheduler in self.arguments.schedulers or ():
                scheduler.step()
        if self.arguments.train_step:
            with self.mode(True), stepping_within(optimizers, call):
                loss = self.arguments.take_step(batch)[LOSS]
        else:
            loss = self.backward(batch, episode.consts | call.sizes)
            stepper = Stepper(optimizers, self.parameters, self.arguments.clip_grad_norm)
            stepper.step(call, loss.item(), is_last=call is episode.calls[-1])
        if not loss.isfinite():
            raise FloatingPointError("the loss is not finite")
        return recorded(loss).reshape(()).float()

    def backward(self, batch: Tensors, consts: Mapping[str, int]) -> torch.Tensor:
        for parameter in self.parameters:
            parameter.grad = None
        with self.mode(True):
            (loss,) = self.scores([self.arguments.loss], batch, consts)
            if loss.requires_grad:
                loss.backward()
        return loss
