"""A fixed, quick run of the generator in tests/differential, and gradients at awkward points."""

import dataclasses
import math

import pytest
import torch

from differential.compare import Pack, check, difference, faults, shrink
from differential.generator import (
    Generator,
    VaryingGenerator,
    generate,
    generate_varying,
    spellings,
)
from differential.program import Program
from differential.templates import TEMPLATES
from differential.varying import VARYING_TEMPLATES

RANDOM = """
rand randn randint randperm rand_like randn_like randint_like normal uniform log_normal exponential
random bernoulli multinomial gumbel_softmax dropout dropout1d dropout2d dropout3d alpha_dropout
Dropout Dropout1d Dropout2d Dropout3d AlphaDropout RReLU
"""
# Constants, namespaces, containers, and questions that are answered at compile time.
NO_OPERATIONS = """
float32 float64 int32 int64 uint8 complex64 complex128 cdouble e pi inf nan newaxis strided
channels_last contiguous_format preserve_format distributions linalg special nn functional Tensor Size
Buffer Parameter ModuleList Sequential cpu cuda device dtype finfo iinfo get_default_dtype
result_type promote_types is_tensor requires_grad stride enable_grad inference_mode
autograd func utils is_leaf _assert _assert_async _check _check_index _check_tensor_all _check_value
"""
# Drawn at the end of a program, or tested in tests/steps.
GRADIENTS = """
grad backward functional_call clip_grad_norm clip_grad_value clip_grads_with_norm get_total_norm
checkpoint utils
"""


@pytest.mark.large
def test_the_generator_reaches_every_deterministic_operation():
    reached = set()
    for seed, name in enumerate(TEMPLATES):
        generator = Generator(seed)
        generator.add(name)
        reached |= generator.reached
    for seed, name in enumerate(sorted(set(VARYING_TEMPLATES) - set(TEMPLATES))):
        generator = VaryingGenerator(seed)
        generator.add(name)
        reached |= generator.reached
    assert sorted(set(TEMPLATES | VARYING_TEMPLATES) - reached) == []
    others = (RANDOM + NO_OPERATIONS + GRADIENTS).split()
    assert sorted(set(spellings()) - reached - set(others)) == []


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("seeds", "fuses"),
    [(range(12), True), pytest.param(range(12, 16), False, marks=pytest.mark.large)],
    ids=str,
)
def test_random_programs(seeds, fuses, tmp_path):
    reports = check([generate(seed)[0] for seed in seeds], tmp_path, fuses)
    assert not reports, "\n".join(reports)


@pytest.mark.numeric
def test_random_programs_whose_sizes_vary(tmp_path):
    reports = check([generate_varying(seed)[0] for seed in range(6)], tmp_path, fuses=True)
    assert not reports, "\n".join(reports)


AWKWARD = [0.0, 1.0, -1.0, 2.0, 0.5, math.inf, -math.inf, math.nan]

# `a` and `b` hold every pair of those, and `t` has ties and zeros. One case a line.
EDGES = """
a.abs()
a.relu()
a.sqrt()
a.log()
a.log1p()
a.exp() + b.expm1()
a.tanh() + b.sigmoid()
a.erf()
a * b
a / b
a ** b
a ** 0 + b ** 2
a ** 0.5
torch.fmod(a, b)
torch.atan2(a, b)
torch.maximum(a, b)
torch.minimum(a, b)
a.clamp(0, 1)
a.sqrt().floor()
F.gaussian_nll_loss(t[0, 0], t[0, 1], t[1, 0])
torch.where(a > 0, a.log(), b)
a.amax(1) + b.amin(1)
t.amax(1) + t.amin(1) + t.max() + t.min(1).values
t.prod(1)
t.cumprod(1)
t.cummax(1).values + t.cummin(1).values
t.norm(dim=1) + (t * 0).norm(dim=1) + (t * 0).std(1)
t.masked_fill(t == 0, -math.inf).softmax(1)
t.masked_fill(t == 0, -math.inf).log_softmax(1)
t.scatter_reduce(1, i, t.flip(0), 'prod')
t.scatter_reduce(1, i, t.flip(0), 'amax') + t.scatter_reduce(1, i, t.flip(0), 'amin')
"""
# A step must have a finite loss and gradients. So the gradients are results here, and what is not
# finite is compared apart from the rest.
WITH_GRADIENTS = """with torch.enable_grad():
    a, b, t = [x.clone().requires_grad_() for x in (a, b, t)]
    y = ({}).flatten()
    seed = torch.where(y.isfinite(), seeds[: len(y)], 0)
    gradients = torch.autograd.grad(y, [a, b, t], seed, materialize_grads=True)
found = torch.cat([y.detach(), *[x.flatten() for x in gradients]])
finite = torch.where(found.isfinite(), found, 0)
signs = torch.stack([found != found, found > 1e30, found < -1e30])"""


@pytest.mark.numeric
@pytest.mark.skipif(torch.__version__ < "2.16", reason="its clamp has another gradient at a bound")
def test_gradients_at_ties_zeros_and_infinities(tmp_path):
    a, b = torch.meshgrid(torch.tensor(AWKWARD), torch.tensor(AWKWARD), indexing="ij")
    t = torch.tensor([[2.0, 3, 3, -1, -1], [2, 0, 3, 2, 1], [0, 2, 0, 3, 3], [1, 1, 2, 2, 0]])
    leaves = {"a": a.contiguous(), "b": b.contiguous(), "t": t}
    leaves |= {"i": torch.tensor([0, 0, 1, 1, 1]).repeat(4, 1), "seeds": torch.linspace(-1, 2, 64)}
    programs = [
        Program(line, leaves, {}, WITH_GRADIENTS.format(line).splitlines(), ["finite", "signs"])
        for line in EDGES.strip().splitlines()
    ]
    found = zip(programs, faults(programs, tmp_path), strict=True)
    assert {program.name: fault for program, fault in found if fault} == {}


def three_steps():
    leaves = {"w": torch.linspace(-1, 1, 5).requires_grad_()}
    return Program("steps", leaves, {}, ["a = w.exp()", "b = a.sin()", "c = b * 2"], ["a", "c"])


def test_a_wrong_gradient_is_noticed(tmp_path):
    right = three_steps()
    wrong = dataclasses.replace(right, lines=[*right.lines[:2], "c = b * 1.99 + b.detach() * 0.01"])
    [look_up] = Pack([right, wrong]).run(tmp_path, fuses=True)
    assert difference(right, 0, look_up) is None
    assert difference(right, 1, look_up).startswith("gradient w: off by")


def test_shrinking_keeps_only_the_statement_at_fault():
    def find_faults(programs):
        return [".sin()" in "".join(program.lines) for program in programs]

    small, _ = shrink(three_steps(), True, find_faults)
    assert (small.lines, len(small.outputs)) == (["b = a.sin()"], 1)
