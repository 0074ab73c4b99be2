"""Sets up a check and takes it down again."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils import _python_dispatch

from mlower.devices import cuda, legacy, transport
from mlower.devices.calls import Calls
from mlower.devices.diagnostics import Diagnostic
from mlower.devices.faults import Faults
from mlower.devices.methods import HANDLERS
from mlower.devices.operators import Operators
from mlower.devices.optimizers import Optimizers, StepLimit
from mlower.devices.patches import Patches
from mlower.devices.sites import THREAD_STARTS, here
from mlower.errors import DeviceError


def _is_checking() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, Calls) for mode in modes)


def _follow_threads(patches: Patches, faults: Faults, gpus: cuda.Gpus) -> None:
    """PyTorch keeps modes by thread, so each new thread gets its own."""

    @patches.wrap(threading.Thread, "start")
    def start(original: Any, thread: threading.Thread) -> None:
        THREAD_STARTS[thread] = here()
        original(thread)

    @patches.wrap(threading.Thread, "_bootstrap_inner")
    def run(original: Any, thread: threading.Thread) -> None:
        # Not `with operators`, which sets flags of the whole process: a thread may outlive the check.
        operators = Operators(faults)
        _python_dispatch._push_mode(operators)
        try:
            with Calls(operators, gpus, HANDLERS):
                original(thread)
        finally:
            _python_dispatch._pop_mode()


def _compile_nothing(patches: Patches) -> None:
    patches.enter_context(torch.compiler.set_stance("force_eager"))

    @patches.wrap(torch, "compile")
    def without_inductor(original: Any, model: Any = None, **options: Any) -> Any:
        return original(model, backend="eager")  # Inductor is slow to import, and probes the GPU


def _allow_recomputation(patches: Patches) -> None:
    """`checkpoint` compares the devices of saved and recomputed tensors, and reads the first
    from within an operation, where it sees the CPU."""
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    blind = checks | {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}}
    patches.set(torch.utils.checkpoint, _allowed_determinism_checks_to_fns=blind)


def _restore_default_device(patches: Patches) -> None:
    """A default GPU that the program sets would outlive the pretend ones."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    patches.callback(torch.set_default_device, context and context.device)


@contextlib.contextmanager
def pretend_gpus(
    on_diagnostic: Callable[[Diagnostic], None], steps: int | None = None
) -> Iterator[None]:
    """Runs its body with pretend GPUs. After `steps` optimizer steps it raises `StepsTaken`."""
    faults, gpus = Faults(on_diagnostic), cuda.Gpus()
    optimizers = Optimizers(faults)
    with Patches() as patches:
        _compile_nothing(patches)  # first: it imports Dynamo, which keeps what it finds in `torch`
        cuda.install(patches, gpus)
        legacy.install(patches, gpus, faults)
        transport.install_files(patches, gpus)
        transport.install_generator_states(patches, faults)
        transport.install_loaders(patches, faults)
        transport.install_data_parallel(patches, faults)
        faults.modules.install(patches)
        optimizers.install(patches)
        if steps:
            StepLimit(steps, optimizers).install(patches)
        _follow_threads(patches, faults, gpus)
        _allow_recomputation(patches)
        _restore_default_device(patches)
        operators = patches.enter_context(Operators(faults))
        patches.enter_context(Calls(operators, gpus, HANDLERS))
        patches.callback(faults.finish)
        yield


@contextlib.contextmanager
def check_devices() -> Iterator[None]:
    """Runs its body on the CPU as if there were GPUs, and raises `DeviceError` on leaving if
    PyTorch would have stopped. If there are only warnings, they go to `warnings.warn`."""
    if _is_checking():  # the check around this one reports
        yield
        return
    diagnostics: list[Diagnostic] = []
    try:
        with pretend_gpus(diagnostics.append):
            yield
    except Exception as failure:
        _raise_errors(diagnostics, failure)
        raise
    _raise_errors(diagnostics, None)
    for diagnostic in diagnostics:
        warnings.warn(str(diagnostic), stacklevel=3)


def _raise_errors(diagnostics: list[Diagnostic], failure: Exception | None) -> None:
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise DeviceError(diagnostics) from failure
