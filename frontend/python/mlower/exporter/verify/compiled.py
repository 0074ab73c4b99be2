"""Builds variants of the exported description for the CPU, and plays an episode on one."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from mlower.compiler import build_library, run_compiler
from mlower.errors import Error
from mlower.exporter.calling import Tensors
from mlower.exporter.literals import BATCH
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
from mlower.handle import Handle

TRAINING_KEYS = ("targets", "loss", "metrics", "train_step", "optimizers", "clip_grad_norm")

Json = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def without(description: Json, *keys: str) -> Json:
    return {key: value for key, value in description.items() if key not in keys}


def write_beside(weights: Path, description: Json) -> Path:
    path = weights.with_name("check.json")
    path.write_text(json.dumps(description, indent=0), encoding="utf-8")
    return path


class Stopped(Exception):
    """The compiled model raised in this call."""

    def __init__(self, call: int, cause: Error) -> None:
        super().__init__(call)
        self.call, self.cause = call, cause


class Compiled(Handle):
    def __init__(
        self, description: Json, weights: Path, watch: str | None = None, **variables: str
    ) -> None:
        path = write_beside(weights, description)
        options = {"device": "cpu", "allow": "no-gradient", "watch": watch}
        self.manifest = build_library(path, options, MLOWER_FIXED_RANDOM="1", **variables).manifest
        super().__init__(self.manifest, threads=torch.get_num_threads())
        self.description, self.weights = description, weights
        self.has_exported_weights = False

    def shapes(self, function: str) -> list[tuple[dict[str, int], Shapes]]:
        """The consts and the shapes of the inputs: as declared, then at forward's listed batches."""
        consts = self.description.get("consts", {})
        entries = [each for each in self.manifest["entries"] if each["function"] == function]
        found = [(consts, {k["name"]: tuple(k["shape"]) for k in e["inputs"]}) for e in entries]
        listed = self.description.get("sizes", {}).get(BATCH) if function == "infer" else None
        ports = self.description.get("inputs", {})
        for rows in listed[1:] if isinstance(listed, list) else ():
            shapes = {
                name: (rows, *shape[1:]) if ports[name]["shape"][:1] == [BATCH] else shape
                for name, shape in found[0][1].items()
            }
            found.append((consts | {BATCH: rows}, shapes))
        return found

    def start_over(self) -> None:
        """With the optimizers as they are before any step."""
        self.close()
        super().__init__(self.manifest, threads=torch.get_num_threads())
        self.has_exported_weights = False

    def restart(self) -> None:
        if not self.has_exported_weights:
            self.load_weights(self.weights)
        self.reset()

    def infer(self, call: Call) -> Tensors:
        entry = self._entries[f"run_{call.entry}" if call.entry else "infer"]
        outputs = entry((), {name: call.batch[name] for name in entry.names})
        return {name: torch.as_tensor(value) for name, value in outputs.items()}

    def play(self, episode: Episode, keys: Iterable[Key], start: Tensors) -> Record:
        """Records the weights that `keys` name. `start` has samples of their initial values."""
        self.restart()
        record: Record = {}
        for index, call in enumerate(episode.calls):
            try:
                if call.trains:
                    self._call("set_lr_scale", call.rate_scale)
                    loss = self.train_step(**call.batch)
                    record[Key(index, Kind.LOSS)] = torch.tensor(loss, dtype=torch.float32)
                else:
                    for name, output in self.infer(call).items():
                        record[Key(index, Kind.OUTPUT, name)] = recorded(output)
            except Error as error:
                raise Stopped(index, error) from None
        ports = {name: port for port, names in self._weights for name in names}
        self.has_exported_weights = not any(call.trains for call in episode.calls)
        for key in keys:
            if key.kind.is_of_weight:
                present = sample(self._read(ports[key.name], as_tensor=True))
                self.has_exported_weights &= torch.equal(present, start[key.name])
                record[key] = change(start[key.name], present)
        return record


class Program:
    """Only a built program works out metrics, so this runs its `eval` on an episode's one call."""

    def __init__(self, description: Json, weights: Path) -> None:
        self.description, self.weights = without(description, "optimizers", "train_step"), weights

    def play(self, episode: Episode, keys: Iterable[Key], start: Tensors) -> Record:
        path, data = write_beside(self.weights, self.description), self.weights.with_name("data")
        save_file({k: v.contiguous().clone() for k, v in episode.calls[0].batch.items()}, data)
        files = [f"--data={data}", *([f"--weights={self.weights}"] if start else [])]
        words = ["run", "--device=cpu", "--", str(path), "eval", "--json", *files]
        try:
            scores = json.loads(run_compiler(*words, MLOWER_FIXED_RANDOM="1").stdout)
        except Error as error:
            raise Stopped(0, error) from None
        found = {key: scores[key.name or "loss"] for key in keys}
        return {k: torch.tensor(math.nan if v is None else v).float() for k, v in found.items()}
