"""Runs PyTorch with the liberties that mlower may take. No result may depend on those."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = re.compile(
    r"aten\.(.*mm|.*mv|v?dot|convolution.*|_fft_.*|_trilinear|.*attention.*|.*rnn.*)\."
)


def loses_an_infinity(operation, args, kwargs):
    """No integer stands for one, and a Fourier transform makes it NaN or not by its method."""
    if "_fft_" in str(operation):
        return not args[0].isfinite().all()
    if operation is torch.ops.aten._to_copy.default:
        source, dtype = args[0], kwargs.get("dtype") or args[0].dtype
    elif operation is torch.ops.aten.copy_.default:
        source, dtype = args[1], args[0].dtype
    else:
        return False
    return dtype in (torch.uint8, torch.int32, torch.int64) and not source.isfinite().all()


def pools_padding_alone(operation, args, kwargs):
    """Such a window's index lies outside it, or outside the image, and backward writes there."""
    if not re.match(r"aten\.max_pool\dd_with_indices\.", str(operation)):
        return False
    return operation(torch.zeros(args[0].shape), *args[1:], **kwargs)[0].isinf().any()


class Latitude(TorchDispatchMode):
    """Products flush subnormal numbers, and an infinity that is lost or a wild index is an error."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if loses_an_infinity(operation, args, kwargs):
            raise ValueError("the result is not defined")
        torch.set_flush_denormal(bool(PRODUCTS.match(str(operation))))
        try:
            result = operation(*args, **kwargs)
        finally:
            torch.set_flush_denormal(False)
        if pools_padding_alone(operation, args, kwargs):
            raise ValueError("the gradient is not defined")
        return result
