"""Second derivatives of the cases of tests/operations/*.txt, in a description and in PyTorch.

The loss weighs each output by a seed. Its gradient, taken along a fixed direction, is differentiated
again: for the parameters, which gives a product with the Hessian, and for the seeds, which gives one
with the Jacobian.
"""

import re

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

NUDGE, JUMP = 1e-7, 1e-3


def reals(x):
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten()


def direction(x):
    return torch.arange(x.numel()).view(x.shape) % 7 - 2.5


def with_second_order(doc, flat, sizes):
    """A step that does the default one's work, and leaves those derivatives in the buffer `second`.

    `flat` has an expression for each output that has a gradient, and `sizes` its element count.
    """
    step = [
        f"{', '.join(doc['outputs'])}, = self({', '.join(f'{k}={k}' for k in doc['inputs'])})",
        f"flat = [x.flatten() for x in [{', '.join(flat)}]]",
        "seeds = [weight[i:i + len(x)].clone().requires_grad_() for i, x in enumerate(flat)]",
        "loss = sum((x * seed).sum() for x, seed in zip(flat, seeds))",
        "live = [p for _, p in sorted(self.named_parameters()) if p.requires_grad]",
        "slopes = torch.autograd.grad(loss, live, create_graph=True, materialize_grads=True)",
        "ways = [torch.arange(p.numel()).view(p.shape) % 7 - 2.5 for p in live]",
        "second = torch.autograd.grad(slopes, live + seeds, ways, materialize_grads=True)",
        "self.second.copy_(torch.cat([x.flatten() for x in second]))",
        "loss.backward()",
        "opt.step()",
        "return loss",
    ]
    root = doc["modules"]["Cases"] | {"buffers": {"second": f"torch.zeros({sum(sizes)})"}}
    return doc | {
        "modules": doc["modules"] | {"Cases": root},
        "optimizers": [doc["optimizers"][0] | {"name": "opt"}],
        "train_step": step,
    }


def exact_derivatives(case, inputs, seeds):
    """For the case's parameters, in the order of their names, and then for its seeds."""
    live = [p for _, p in sorted(case.named_parameters()) if p.requires_grad]

    def outputs():
        with sdpa_kernel(SDPBackend.MATH):
            return [reals(x) for x in case(**inputs) if x.requires_grad]

    totals, by_seed = [torch.zeros_like(p) for p in live], []
    for index, (output, seed) in enumerate(zip(outputs(), seeds, strict=True)):
        try:
            *shares, own = by_autograd(output, seed.clone().requires_grad_(), live)
        except RuntimeError as error:
            if not re.search("not implemented|is unsupported", str(error)):
                raise
            shares = by_differences(lambda index=index: outputs()[index], seed, live)
            own = torch.stack([along_direction(x, None, live) for x in output])
        totals = [total + share for total, share in zip(totals, shares, strict=True)]
        by_seed.append(own)
    return [*totals, *by_seed]


def along_direction(output, seed, parameters, create_graph=False):
    slopes = torch.autograd.grad(
        output, parameters, seed, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    return sum((slope * direction(slope)).sum() for slope in slopes if slope is not None)


def by_autograd(output, seed, parameters):
    along = along_direction(output, seed.to(output.dtype), parameters, True) + 0 * seed.sum()
    return torch.autograd.grad(
        along, [*parameters, seed], retain_graph=True, materialize_grads=True
    )


def by_differences(output, seed, parameters):
    """For the operations that have no second derivative in PyTorch. It is NaN at a kink."""
    if seed.dtype != torch.float64:
        return [torch.full_like(p, torch.nan) for p in parameters]
    start, sides = [p.data for p in parameters], []
    for nudge in (NUDGE, -NUDGE):
        for p, first in zip(parameters, start, strict=True):
            p.data = first + nudge * direction(p)
        sides.append(torch.autograd.grad(output(), parameters, seed, materialize_grads=True))
    for p, first in zip(parameters, start, strict=True):
        p.data = first
    changes = [up - down for up, down in zip(*sides, strict=True)]
    return [torch.where(x.abs() < JUMP, x / (2 * NUDGE), torch.nan) for x in changes]
