"""A small program: statements over named tensors and layers, and what PyTorch makes of it."""

import ast
import copy
import math
import re
import zlib
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from reference import OneDevice
from torch import nn

# The sizes of a program that varies: the usual ones, both ends, and around the vector widths.
POINTS = [
    {"rows": rows, "length": length}
    for rows, length in [(11, 6), (1, 3), (33, 18), (16, 7), (2, 17), (15, 8)]
]


@dataclass
class Program:
    name: str
    leaves: dict = field(default_factory=dict)  # parameters where they require a gradient
    layers: dict = field(default_factory=dict)  # name: (the description's layer, PyTorch's)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    point: dict = field(default_factory=dict)  # one of POINTS, if it varies

    def at_each_point(self):
        return [replace(self, point=point) for point in POINTS] if self.point else [self]

    def statements(self):
        return re.split(r"\n(?! |elif |else:)", "\n".join(self.lines))

    def without_unused(self):
        words = set(re.findall(r"\w+", " ".join(self.lines + self.outputs)))
        leaves = {k: v for k, v in self.leaves.items() if k in words}
        layers = {k: v for k, v in self.layers.items() if k in words}
        return replace(self, leaves=leaves, layers=layers)

    def __str__(self):
        leaves = [
            f"{name}: {str(t.dtype)[6:]}{list(t.shape)}{' parameter' * t.requires_grad}"
            for name, t in self.leaves.items()
        ]
        layers = [f"{name}: {spec or layer.module}" for name, (spec, layer) in self.layers.items()]
        lines = [*leaves, *layers, *self.lines, f"return {', '.join(self.outputs)}"]
        return "\n".join(f"    {line}" for line in lines)


def is_real_or_complex(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def loss_weights(name, output):
    """Random, so that no gradient cancels as that of a softmax's sum would. Fewer are a prefix of more."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    count = output.numel() * (1 + output.is_complex())
    return torch.rand(count, generator=generator, dtype=torch.float32) * 4 - 2


def finite_part(output):
    """What the loss sees of an output, as reals."""
    flat = (torch.view_as_real(output) if output.is_complex() else output).reshape(-1)
    return flat.masked_fill(flat.isinf(), 0)


def shaken(tensor, jitter):
    """Equal values stay equal, and 0, 1 and -1 stay as they are."""
    size = tensor.abs().clamp(max=1e30)
    return tensor * (1 + 1.5 * jitter * ((size - 1) * 1e7).sin())


def prepared(leaf, wide, jitter):
    tensor = leaf.detach().clone()
    if wide and is_real_or_complex(tensor):
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
        tensor = shaken(tensor, jitter) if jitter else tensor
    return tensor.requires_grad_(leaf.requires_grad)


@lru_cache(maxsize=1024)
def compiled(statement, wide):
    tree = OneDevice(wide).visit(ast.parse(statement))
    return compile(ast.fix_missing_locations(tree), "<program>", "exec")


@lru_cache(maxsize=256)
def working_copy(layer, wide):
    return copy.deepcopy(layer).double() if wide else copy.deepcopy(layer)


def as_new(layer, wide):
    """A copy with no gradients, and its first buffers. Making one anew would cost more than the run."""
    twin = working_copy(layer, wide)
    twin.zero_grad()
    for name, buffer in layer.named_buffers():
        setattr(twin, name, buffer.to(getattr(twin, name).dtype, copy=True))
    return twin


def execute(program, wide=False, training=False, jitter=0.0):
    """The variables at the end; `self` holds the layers."""
    torch.set_default_dtype(torch.float64 if wide else torch.float32)
    try:
        layers = nn.ModuleDict({k: as_new(v, wide) for k, (_, v) in program.layers.items()})
        scope = {name: prepared(leaf, wide, jitter) for name, leaf in program.leaves.items()}
        scope |= {"torch": torch, "F": F, "nn": nn, "math": math, "device": torch.device("cpu")}
        scope |= program.point
        scope["self"] = layers.train(training)
        for statement in program.statements():
            exec(compiled(statement, wide), scope)
        return scope
    finally:
        torch.set_default_dtype(torch.float32)


def results(program, wide, jitter=0.0):
    """What a binary can be asked for: outputs, gradients, and buffers after one step."""
    scope = execute(program, wide, False, jitter)
    found = {f"output {k}": scope[k].detach().resolve_conj().clone() for k in program.outputs}
    if program.layers:
        scope = execute(program, wide, True, jitter)
    terms = []
    for name in program.outputs:
        output = scope[name].resolve_conj()
        if output.requires_grad:
            terms.append((finite_part(output) * loss_weights(name, output)).sum())
    if terms:
        sum(terms).backward()
    parameters = {k: scope[k] for k, leaf in program.leaves.items() if leaf.requires_grad}
    for name, p in (parameters | dict(scope["self"].named_parameters())).items():
        found[f"gradient {name}"] = torch.zeros_like(p) if p.grad is None else p.grad.resolve_conj()
    return found | {f"buffer {k}": v for k, v in scope["self"].named_buffers()}
