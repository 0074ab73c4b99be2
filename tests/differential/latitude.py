"""Runs PyTorch with the liberties that mlower may take. No result may depend on those."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = re.compile(r"aten\.(.*mm|.*mv|v?dot|convolution.*|_fft_.*|_trilinear|.*attention.*|.*rnn.*)\.")


def casts_an_infinity(operation, args, kwargs):
    if operation is torch.ops.aten._to_copy.default:
        source, dtype = args[0], kwargs.get("dtype") or args[0].dtype
    elif operation is torch.ops.aten.copy_.default:
        source, dtype = args[1], args[0].dtype
    else:
        return False
    return dtype in (torch.uint8, torch.int32, torch.int64) and not source.isfinite().all()


class Latitude(TorchDispatchMode):
    """Products flush subnormal numbers, and no integer stands for an infinity."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if casts_an_infinity(operation, args, kwargs):
            raise ValueError("C++ leaves this cast undefined")
        torch.set_flush_denormal(bool(PRODUCTS.match(str(operation))))
        try:
            return operation(*args, **kwargs)
        finally:
            torch.set_flush_denormal(False)
