"""The old tensor types: `torch.FloatTensor`, `torch.cuda.FloatTensor` and their kin."""

from typing import Any

import torch

from mlower.devices.cuda import Gpus
from mlower.devices.faults import Faults
from mlower.devices.patches import Patches
from mlower.devices.placements import CPU, Placement, find, is_tracked, place, placement_of
from mlower.devices.rules import operand
from mlower.devices.sites import here

KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class TensorType(type):
    """Stands in for one of the types. `real` is PyTorch's CPU type of the same dtype."""

    real: Any
    is_cuda: bool
    gpus: Gpus
    faults: Faults

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real) and placement_of(value).on_gpu == cls.is_cuda

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.faults.is_finished:
            return cls.real(*args, **kwargs)
        device = cls.gpus.resolve((kwargs.pop("device", None) or "cuda") if cls.is_cuda else CPU)
        if args and is_tracked(args[0]) and placement_of(args[0]).on_gpu != cls.is_cuda:
            cast = cls.__name__.removesuffix("Tensor").lower()
            cls.faults.old_constructor(operand(args[0]), device, cast)
            return args[0].to(device if cls.is_cuda else args[0].device, cls.real.dtype)
        result = cls.real(*args, **kwargs)
        if args and is_tracked(args[0]):
            return result
        return _on(result, device) if cls.is_cuda else result


def _on(tensor: Any, device: Any) -> Any:
    copy = tensor.clone()  # the original may share an array's memory
    place(copy, Placement(device, here()))
    return copy


def parse_type(kind: Any, gpus: Gpus) -> tuple[str, bool]:
    """For a type or its name: the name of the CPU type of that dtype, and if it is on a GPU."""
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    if name == "torch.Tensor":
        return name, gpus.is_default_type
    return name.replace(".cuda.", "."), ".cuda." in name


def install(patches: Patches, gpus: Gpus, faults: Faults) -> None:
    for name in (f"{kind}Tensor" for kind in KINDS):
        shared = {"real": getattr(torch, name), "gpus": gpus, "faults": faults}
        for module in (torch, torch.cuda):
            own = {"__module__": module.__name__, "is_cuda": module is torch.cuda}
            patches.set(module, **{name: TensorType(name, (), shared | own)})

    @patches.wrap(torch._C, "_set_default_tensor_type")
    def set_default_type(original: Any, kind: Any) -> None:
        original(kind.real if isinstance(kind, TensorType) else kind)
        gpus.is_default_type = kind.is_cuda is True
        if gpus.is_default_type and "__new__" not in vars(torch.Tensor):
            patches.set(torch.Tensor, __new__=staticmethod(new_tensor))

    def new_tensor(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.Tensor(...)`, which no mode sees, follows the default type."""
        tensor = torch._C.TensorBase.__new__(cls, *args, **kwargs)
        if gpus.is_default_type and not (args and is_tracked(args[0])) and find(tensor):
            place(tensor, Placement(gpus.resolve("cuda"), here()))
        return tensor
