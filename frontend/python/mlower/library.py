"""One handle of a model's C library, through ctypes. A call releases the GIL."""

import _ctypes
import ctypes
import operator
import threading
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from mlower.errors import Error

# The arguments that follow the handle. An entry point's are all pointers.
ARGUMENT_TYPES: dict[str, list[Any]] = {
    "create": [c_void_p],
    "destroy": [],
    "error": [],
    "get": [c_char_p, c_void_p, c_size_t],
    "load_checkpoint": [c_char_p],
    "load_weights": [c_char_p],
    "output_shapes": [c_char_p, c_void_p],
    "reset": [],
    "save_checkpoint": [c_char_p],
    "save_weights": [c_char_p],
    "set": [c_char_p, c_void_p, c_size_t],
    "set_lr": [c_int, c_double],
    "set_lr_scale": [c_double],
    "set_momentum": [c_int, c_double],
    "set_shapes": [c_char_p, c_char_p],
    "set_size": [c_char_p, c_int64],
}


class Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("threads", c_int), ("seed", c_uint64))


def whole_number(name: str, value: Any, bits: int) -> int:
    """ctypes would cut a larger one down in silence."""
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 2**bits:
        raise Error(f"`{name}` must be a whole number from 0 to 2**{bits} - 1, not {value!r}")
    return operator.index(value)


def release(destroy: Any, pointer: c_void_p, shared_object: ctypes.CDLL) -> None:
    destroy(pointer)
    _ctypes.dlclose(shared_object._handle)


class Library:
    """Callers hold `lock` around `call`, and around calls that belong together."""

    def __init__(self, manifest: Mapping[str, Any], threads: int, seed: int) -> None:
        threads, seed = whole_number("threads", threads, 31), whole_number("seed", seed, 64)
        try:
            shared_object = ctypes.CDLL(manifest["path"])
        except OSError as error:
            raise Error(f"cannot load the model's library: {error}") from None

        def declare(name: str, arguments: Sequence[Any]) -> Any:
            function = shared_object[f"{manifest['name']}_{name}"]
            function.argtypes = [c_void_p, *arguments]
            return function

        self.functions = {name: declare(name, types) for name, types in ARGUMENT_TYPES.items()}
        for entry in manifest["entries"]:
            pointers = [c_void_p] * (len(entry["inputs"]) + len(entry["outputs"]))
            self.functions[entry["function"]] = declare(entry["function"], pointers)
        self.functions["error"].restype = c_char_p

        self.has_sizes: bool = manifest["has_sizes"]
        self.sized_for = ""  # the function whose inputs last set the sizes
        self.lock, self.pointer = threading.RLock(), c_void_p()
        options = Options(ctypes.sizeof(Options), threads, seed)
        failed = self.functions["create"](ctypes.byref(self.pointer), ctypes.byref(options))
        destroy = self.functions["destroy"]
        self.release = weakref.finalize(self, release, destroy, self.pointer, shared_object)
        self.release.atexit = False  # a daemon thread may still be in a call
        if failed:
            failure = self.failure()
            self.close()
            raise failure

    def failure(self) -> Error:
        return Error(self.functions["error"](self.pointer).decode(errors="replace"))

    def call(self, name: str, *arguments: Any) -> None:
        if not self.functions:
            raise Error("the handle is closed")
        if self.functions[name](self.pointer, *arguments):
            raise self.failure()

    def close(self) -> None:
        with self.lock:
            self.functions = {}
            self.release()
