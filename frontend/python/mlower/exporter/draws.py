"""Draws from gamma and Dirichlet distributions, and so from beta, by way of normal ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlower.errors import ExportError
from mlower.exporter.source import current_line

# Marsaglia and Tsang's method accepts over 95 % of its candidates, so all fail once in 10**20 draws.
CANDIDATES = 16


def log_gamma_draws(concentration: Tensor) -> Tensor:
    """As logarithms, since the draws of a small concentration underflow."""
    if concentration.requires_grad and torch.is_grad_enabled():
        reason = (
            "mlower has no gradient through a draw from a beta, gamma or Dirichlet distribution"
        )
        raise ExportError(f"{reason}; use `sample()`", current_line())
    alpha = concentration.detach().double()
    # A draw for alpha + 1, times a uniform number to the power 1 / alpha, is one for alpha.
    d = alpha + 2 / 3
    x = torch.randn(CANDIDATES, *alpha.shape, dtype=torch.float64)
    log_uniform = -alpha.new_empty(CANDIDATES + 1, *alpha.shape).exponential_()
    log_v = 3 * (1 + x / (9 * d).sqrt()).clamp(min=0).log()
    is_accepted = log_uniform[1:] < x * x / 2 + d * (1 - log_v.exp() + log_v)
    first = is_accepted.long().argmax(0, keepdim=True)
    return d.log() + log_v.gather(0, first)[0] + log_uniform[0] / alpha


def gamma(concentration: Tensor) -> Tensor:
    draws = log_gamma_draws(concentration).exp().to(concentration.dtype)
    return draws.clamp(min=torch.finfo(draws.dtype).tiny)


def dirichlet(concentration: Tensor) -> Tensor:
    draws = log_gamma_draws(concentration).softmax(-1).to(concentration.dtype)
    limits = torch.finfo(draws.dtype)
    return draws.clamp(limits.tiny, 1 - limits.eps / 2)


def draw_dirichlet(distribution: Any, sample_shape: Any = ()) -> Tensor:
    """`Dirichlet.rsample`, without its `autograd.Function`."""
    return dirichlet(distribution.concentration.expand(distribution._extended_shape(sample_shape)))


# By the names of PyTorch's operations.
DRAWS: dict[str, Callable[[Tensor], Tensor]] = {
    "_standard_gamma": gamma,
    "_sample_dirichlet": dirichlet,
}
