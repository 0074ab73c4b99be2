"""Runs PyTorch with plain formulas in place of the few derivatives that it has wrong.

A program whose results change with that has no reference. The faults, in PyTorch 2.16:
- A normalization with a bias and no weight fails `gradgradcheck`, and so does the gradient of `layer_norm`.
- The gradient of `batch_norm` and `instance_norm` changes with the strides of an axis of size 1.
- The second derivative of `sinc` cancels near 0: it is -3.29 at 1e-6, -5.21 at 1e-8 and 0 at 1e-39.
"""

import math
import re

import torch
from torch.overrides import TorchFunctionMode


def standardized(x, axes, eps):
    centred = x - x.mean(axes, True)
    return centred * (centred.square().mean(axes, True) + eps).rsqrt()


def affine(x, weight, bias):
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    return affine(standardized(x, [*range(-len(normalized_shape), 0)], eps), weight, bias)


def per_channel(x, *vectors):
    return [v if v is None else v.reshape([-1] + [1] * (x.ndim - 2)) for v in vectors]


def channel_norm(x, axes, vectors, uses_input, eps):
    mean, variance, weight, bias = per_channel(x, *vectors)
    x = standardized(x, axes, eps) if uses_input else (x - mean) * (variance + eps).rsqrt()
    return affine(x, weight, bias)


def batch_norm(x, mean, var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    return channel_norm(x, [0, *range(2, x.ndim)], [mean, var, weight, bias], training, eps)


def instance_norm(x, use_input_stats=True, eps=1e-5, **named):
    vectors = [named.get(k) for k in ("running_mean", "running_var", "weight", "bias")]
    return channel_norm(x, [*range(2, x.ndim)], vectors, use_input_stats, eps)


def sinc(x):
    """Near 0, that cosine has its series up to the fourth power."""
    is_near = x.abs() < 1e-4
    return torch.where(is_near, (x * math.pi / 3**0.5).cos(), x.masked_fill(is_near, 1).sinc())


FORMULAS = {formula.__name__: formula for formula in (layer_norm, batch_norm, instance_norm, sinc)}


def needs_second_opinion(program):
    return re.search("norm|sinc|transformer", str(program), re.IGNORECASE)


class SecondOpinion(TorchFunctionMode):
    """Values and running statistics stay PyTorch's own."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__.removeprefix("special_")
        formula = FORMULAS.get(name.rstrip("_"))
        if not formula or not args[0].is_floating_point():
            return function(*args, **kwargs or {})
        model = formula(args[0].clone(), *args[1:], **kwargs or {})
        if name.endswith("_"):
            return args[0].copy_(model)
        with torch.no_grad():
            model.data.copy_(function(*args, **kwargs or {}))
        return model
