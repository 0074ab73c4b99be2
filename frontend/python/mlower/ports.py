"""A model's inputs, outputs and weights, and the conversion of what users give for them."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlower.errors import Error


def is_tensor(value: Any) -> bool:
    """A program that has not imported PyTorch has no tensors, so this never imports it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def tensor_as_array(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_floating_point() and tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.float()  # NumPy lacks bfloat16 and the 8-bit floats
    return (tensor if tensor.layout is torch.strided else tensor.to_dense()).numpy(force=True)


def address_of(array: Any) -> int:
    """Of a dense array. The first way takes a third of the time, but needs a byte to write to."""
    if array.flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    return int(array.ctypes.data)


class Port:
    """The name, type and shape of one tensor of the model."""

    def __init__(self, listed: Mapping[str, Any]) -> None:
        self.name: str = listed["name"]
        self.shape: tuple[int, ...] = tuple(listed["shape"])
        self.dtype_name: str = listed["dtype"]
        self.dtype = np.dtype(self.dtype_name)

    def dense(self, value: Any) -> tuple[Any, int]:
        """The value, row-major and of this type, and its address. One that is so is not copied."""
        if (
            type(value) is not np.ndarray
            and (torch := sys.modules.get("torch"))
            and type(value) is torch.Tensor
            and value.dtype is getattr(torch, self.dtype_name)
            and value.is_cpu
            and value.layout is torch.strided
            and not (value.is_conj() or value.is_neg() or value.is_nested)
            and value.is_contiguous()
            and (address := value.data_ptr()) % self.dtype.alignment == 0
        ):
            return value, address
        array = self.as_array(value)
        if array.dtype != self.dtype or not (array.flags.c_contiguous and array.flags.aligned):
            array = self.converted(array)
        return array, address_of(array)

    def empty(self, shape: tuple[int, ...], as_tensor: bool) -> tuple[Any, int]:
        """A new array or tensor of this type, and its address."""
        if as_tensor:
            torch = sys.modules["torch"]
            tensor = torch.empty(shape, dtype=getattr(torch, self.dtype_name), device="cpu")
            return tensor, tensor.data_ptr()
        array = np.empty(shape, self.dtype)
        return array, address_of(array)

    def as_array(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return value
        try:
            return tensor_as_array(value) if is_tensor(value) else np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise Error(f"`{self.name}` cannot be read as an array: {reason}") from None

    def converted(self, array: Any) -> Any:
        """By the rules for data files: no number loses a fraction or an imaginary part."""
        if array.dtype.kind not in ("biufc" if self.dtype.kind == "c" else "biuf"):
            raise Error(f"`{self.name}` is {array.dtype}, but the model takes {self.dtype}")
        with np.errstate(all="ignore"):
            result = array.astype(self.dtype, order="C")
        if self.dtype.kind in "iu" and (misfits := np.flatnonzero(result != array)).size:
            value, row = array.flat[misfits[0]], misfits[0] // array[:1].size if array.ndim else 0
            reason = "is out of range" if value == np.trunc(value) else "is not a whole number"
            raise Error(
                f"`{self.name}` has {value} in row {row}, which {reason}: the model takes "
                f"{self.dtype}"
            )
        return result
