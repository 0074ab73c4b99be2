"""`load`, and the handle through which Python calls a compiled model."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import numpy as np

from mlower.compiler import FilePath, build_library, path_text
from mlower.entry import Entry, quoted
from mlower.errors import Error
from mlower.library import Library, whole_number
from mlower.ports import Port

LISTED_NAMES = 5


def some_of(names: list[str]) -> str:
    rest = len(names) - LISTED_NAMES
    return quoted(names[:LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def one_or_all(outputs: dict[str, Any]) -> Any:
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


class Handle:
    """
    A compiled model, with its own weights, state and optimizer state.

    Inputs go by position or by name, as arrays, tensors or lists. Results are new NumPy arrays, or
    tensors if an input was one. Threads that share a handle take turns.
    """

    _gives_tensors = False  # from `state_dict`

    def __init__(self, manifest: Mapping[str, Any], threads: int = 0, seed: int = 0) -> None:
        self._library = Library(manifest, threads, seed)
        self._entries = {e["function"]: Entry(self._library, e) for e in manifest["entries"]}
        # A tied parameter has several names.
        self._weights = [(Port(w), [w["name"], *w["aliases"]]) for w in manifest["weights"]]

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        """Runs forward in evaluation mode. Several outputs come as a dictionary."""
        return one_or_all(self._run(self._entries["infer"], args, inputs))

    def run(self, entry: str, /, **inputs: Any) -> Any:
        """Runs one of the description's `entries`. Several outputs come as a dictionary."""
        if f"run_{entry}" not in self._entries:
            names = [name[4:] for name in self._entries if name.startswith("run_")]
            known = f"it has {quoted(names)}" if names else "its description has no `entries`"
            raise Error(f"the model has no entry `{entry}`: {known}")
        return one_or_all(self._run(self._entries[f"run_{entry}"], (), inputs))

    def train_step(self, /, *args: Any, **inputs: Any) -> float:
        """Forward, backward and the update, on one batch of inputs and targets. Gives the loss."""
        if "train_step" not in self._entries:
            raise Error(
                "the model cannot train: it needs a `loss` and `optimizers`, or a `train_step`, "
                "and no `inference` or `quantize`"
            )
        return float(self._run(self._entries["train_step"], args, inputs)["loss"])

    def set_lr(self, group: int, rate: float) -> None:
        """Replaces the learning rate of a group, counted over all optimizers, and its schedule."""
        if not hasattr(rate, "__float__"):
            raise Error(f"a learning rate must be a number, not {type(rate).__name__}")
        self._call("set_lr", whole_number("group", group, 31), float(rate))

    def set_size(self, name: str, value: int) -> None:
        """Sets one of the description's `sizes` that the shapes of the inputs do not give."""
        with self._library.lock:
            self._library.sized_for = ""
            self._library.call("set_size", str(name).encode(), whole_number(name, value, 63))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the parameters and buffers."""
        state: dict[str, Any] = {}
        with self._library.lock:
            for port, names in self._weights:
                state |= dict.fromkeys(names, self._read(port, self._gives_tensors))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes every parameter and buffer; one name of a tied set is enough. All, or none."""
        if not isinstance(state, Mapping):
            raise Error(f"a `state_dict` is a dictionary, not {type(state).__name__}")
        known = {name for _, names in self._weights for name in names}
        missing = [names[0] for _, names in self._weights if state.keys().isdisjoint(names)]
        extra = [name for name in state if name not in known]
        faults = [f"lacks {some_of(missing)}"] if missing else []
        faults += [f"has {some_of(extra)}, which the model does not"] if extra else []
        if faults:
            raise Error(f"the `state_dict` {', and '.join(faults)}")
        values = [(port, *take_weight(port, names, state)) for port, names in self._weights]
        with self._library.lock:
            for port, value, address in values:
                if value.nbytes:
                    self._library.call("set", port.name.encode(), address, value.nbytes)

    def save_weights(self, path: FilePath) -> None:
        """Writes the parameters and buffers as a safetensors file."""
        self._call_on_file("save_weights", path)

    def load_weights(self, path: FilePath) -> None:
        """Reads a safetensors file, as a binary's `--weights` does."""
        self._call_on_file("load_weights", path)

    def save_checkpoint(self, path: FilePath) -> None:
        """Writes all that training needs to go on exactly."""
        self._call_on_file("save_checkpoint", path)

    def load_checkpoint(self, path: FilePath) -> None:
        """Goes on from a checkpoint of a handle, a C library or a binary."""
        self._call_on_file("load_checkpoint", path)

    def reset(self) -> None:
        """Takes `state` back to its initial values."""
        self._call("reset")

    def close(self) -> None:
        """Frees the model's memory and threads, as dropping the handle does."""
        self._library.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise Error("a handle cannot be copied or pickled; load another, and give it a checkpoint")

    def _run(self, entry: Entry, args: tuple[Any, ...], inputs: dict[str, Any]) -> dict[str, Any]:
        return entry(args, inputs)

    def _read(self, weight: Port, as_tensor: bool) -> Any:
        value, address = weight.empty(weight.shape, as_tensor)
        if value.nbytes:
            self._call("get", weight.name.encode(), address, value.nbytes)
        return value

    def _call(self, function: str, *arguments: Any) -> None:
        with self._library.lock:
            self._library.call(function, *arguments)

    def _call_on_file(self, function: str, path: FilePath) -> None:
        self._call(function, os.fsencode(path_text(path)))


def take_weight(port: Port, names: list[str], state: Mapping[str, Any]) -> tuple[Any, int]:
    first, *others = (name for name in names if name in state)
    value, address = port.dense(state[first])
    if value.shape != port.shape:
        raise Error(f"`{first}` has shape {list(value.shape)}, not {list(port.shape)}")
    for name in others:
        pair = port.as_array(value), port.as_array(port.dense(state[name])[0])
        if not np.array_equal(*pair, equal_nan=True):
            raise Error(f"`{first}` and `{name}` differ, but they are one tensor in the model")
    return value, address


def load(
    path: FilePath,
    weights: FilePath | None = None,
    *,
    threads: int = 0,
    seed: int = 0,
    **options: Any,
) -> Handle:
    """
    Builds a description, or finds it built in the cache, and gives a handle to it.

    `weights` is by default the `.safetensors` file beside it, if there is one. With 0 `threads`, it
    uses the CPUs that the process may. Any other keyword is an option of the compiler, such as
    `device="cuda"`, `precision="bf16"` or `set={"batch": 1}`.
    """
    build = build_library(path, options)
    beside = os.path.splitext(path_text(path))[0] + ".safetensors"
    if weights is None and os.path.lexists(beside):
        weights = beside
    if weights is None and build.manifest["needs_weights"]:
        raise Error(f"the model needs weights, and there is no `{beside}`; give `weights=PATH`")
    if build.warnings:
        warnings.warn(build.warnings, stacklevel=2)
    handle = Handle(build.manifest, threads, seed)
    if weights is not None:
        handle.load_weights(weights)
    return handle
