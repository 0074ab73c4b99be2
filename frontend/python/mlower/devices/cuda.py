"""Stand-ins for what `torch.cuda` and `torch.accelerator` ask of the driver."""

import collections
import os
import threading
import time
import weakref
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from mlower.devices.patches import Patches
from mlower.devices.placements import CPU, Placement
from mlower.devices.sites import frames, here, is_users

GPU_COUNT = 2
MEMORY = 80 << 30
PROPERTIES = SimpleNamespace(
    name="mlower pretend GPU",
    major=8,
    minor=0,
    total_memory=MEMORY,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    warp_size=32,
    L2_cache_size=40 << 20,
    is_integrated=0,
    is_multi_gpu_board=0,
    uuid="00000000-0000-0000-0000-000000000000",
)

# Functions of `torch._C` and of `torch.cuda` whose effect no program can observe here.
IDLE_BINDINGS = """
    _cuda_synchronize _cuda_emptyCache _cuda_ipc_collect _cuda_sleep _cuda_setMemoryFraction
    _cuda_resetPeakMemoryStats _cuda_resetAccumulatedMemoryStats _cuda_set_sync_debug_mode
    _cuda_clearCublasWorkspaces _accelerator_synchronizeDevice _accelerator_setStream
"""
IDLE_FUNCTIONS = "set_stream _check_stray_context"
IDLE_MARKERS = "rangePushA rangePop rangeStartA rangeEnd markA"


def _idle(*args: Any, **kwargs: Any) -> None:
    pass


def _constant(value: Any) -> Any:
    return lambda *args, **kwargs: value


class Gpus:
    """The state of the pretend GPUs."""

    def __init__(self) -> None:
        self.thread = threading.local()
        self.is_default_type = False  # after `set_default_tensor_type(torch.cuda.FloatTensor)`
        self.pinned: weakref.WeakSet[Any] = weakref.WeakSet()

    def current(self) -> int:
        return getattr(self.thread, "index", 0)

    def exchange(self, index: int) -> int:
        """Selects a GPU, and returns the one that was selected. A negative index does nothing."""
        if index < 0:
            return -1
        previous, self.thread.index = self.current(), index
        return previous

    def resolve(self, device: Any) -> Any:
        """The device as a tensor would report it: `cuda` and `0` are both `cuda:0`."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", self.current())
        return CPU if device.type == "cpu" else device


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.time = 0.0

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end.time - self.time) * 1000

    wait = synchronize = _idle
    query = _constant(True)


class Stream:
    cuda_stream = stream_id = priority = 0

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        self.device_index = torch.cuda._get_device_index(device, optional=True)
        self.device = torch.device("cuda", self.device_index)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> "Stream":
        return self

    wait_event = wait_stream = synchronize = __exit__ = _idle
    query, is_capturing = _constant(True), _constant(False)


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """A CPU generator that reports the device that it was asked for."""

    placement: Placement

    def __new__(cls, device: Any = "cpu") -> "Generator":
        generator: Generator = super().__new__(cls)
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        generator.placement = Placement(device, here())
        return generator

    def __reduce__(self) -> tuple[Any, ...]:
        kind = Generator if self.placement.on_gpu else torch._C.Generator
        return kind, (self.device,), super().__reduce__()[2]

    @property
    def device(self) -> Any:
        return self.placement.device


def _device_count() -> int:
    """Libraries see one GPU: with more, a `Trainer` would change the size of its batches."""
    caller = next(frame for frame in frames() if frame.f_globals is not globals())
    is_torch = caller.f_globals.get("__name__", "").partition(".")[0] == "torch"
    return GPU_COUNT if is_torch or is_users(caller.f_code.co_filename) else 1


def _zeros(*args: Any, **kwargs: Any) -> Any:
    return collections.defaultdict(int)


def install(patches: Patches, gpus: Gpus) -> None:
    _replace_driver(patches, gpus)
    _replace_libraries(patches)


def _replace_driver(patches: Patches, gpus: Gpus) -> None:
    # These only hold seeds and states. Random numbers come from the CPU's generator, as they
    # would in a run on the CPU.
    generators = tuple(Generator(index) for index in range(GPU_COUNT))
    patches.set(
        torch._C,
        **dict.fromkeys(IDLE_BINDINGS.split(), _idle),
        _cuda_getDeviceCount=_constant(GPU_COUNT),
        _cuda_getDevice=gpus.current,
        _cuda_setDevice=gpus.exchange,
        _cuda_canDeviceAccessPeer=_constant(True),
        _cuda_memorySnapshot=_constant({"segments": []}),
        _accelerator_getAccelerator=_constant(torch.device("cuda")),
        _accelerator_getDeviceIndex=gpus.current,
        _accelerator_setDeviceIndex=gpus.exchange,
        _accelerator_exchangeDevice=gpus.exchange,
        _accelerator_maybeExchangeDevice=gpus.exchange,
        _accelerator_getStream=Stream,
        _accelerator_getDefaultGenerator=generators.__getitem__,
        _accelerator_getMemoryInfo=_constant((MEMORY, MEMORY)),
        _accelerator_isAllocatorInitialized=_constant(False),
    )
    patches.set(
        torch.cuda,
        **dict.fromkeys(IDLE_FUNCTIONS.split(), _idle),
        **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw"), _constant(0)),
        _initialized=True,
        _is_in_bad_fork=_constant(False),
        is_available=_constant(True),
        device_count=_device_count,
        _exchange_device=gpus.exchange,
        _maybe_exchange_device=gpus.exchange,
        _get_device_properties=_constant(PROPERTIES),
        default_generators=generators,
        current_stream=Stream,
        default_stream=Stream,
        Stream=Stream,
        Event=Event,
    )
    for module in (torch.cuda, torch.cuda.memory):
        patches.set(module, memory_summary=_constant(f"{PROPERTIES.name}: no memory is counted"))
        patches.set(module, memory_stats=_zeros, mem_get_info=_constant((MEMORY, MEMORY)))
    patches.set(torch.accelerator, memory_stats=_zeros)
    patches.set(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=_constant(False))
    patches.set(torch, Generator=Generator)
    patches.set(torch.Tensor, record_stream=_idle)


def _replace_libraries(patches: Patches) -> None:
    """The profilers, cuDNN and kernels that only a GPU can run."""
    # Transformers would download its own.
    patches.enter_context(mock.patch.dict(os.environ, USE_HUB_KERNELS="0"))
    patches.set(
        torch.cuda.nvtx, _nvtx=SimpleNamespace(**dict.fromkeys(IDLE_MARKERS.split(), _idle))
    )
    patches.set(torch.cuda.profiler, start=_idle, stop=_idle)
    patches.set(torch.nn.RNNBase, flatten_parameters=_idle)

    @patches.wrap(torch._C, "_set_sdp_use_math")
    def keep_plain_attention(original: Any, enabled: bool) -> None:
        original(True)  # the CPU lacks most of the kernels that a program may insist on

    @patches.wrap(torch.autograd.profiler.profile, "__init__")
    def profile_the_cpu(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **(kwargs | {"use_cpu": True, "use_device": None}))
