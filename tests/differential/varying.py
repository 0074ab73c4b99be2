"""Operands whose sizes vary at run time, and statements with masks, conditions and loops."""

import operator

import torch
from torch import nn

from differential.operands import Operands
from differential.program import POINTS
from differential.templates import read_templates

TEXT = r"""
mask: {t}[{bools(*s[: upto(len(s))])}]
mask: {x}[{x} > {threshold}]
mask: {x}[..., {bools(s[-1])}]
mask: {x2}[{x2}[:, 0] > {threshold}] @ {f(b, c)}
mask: {x}[{x} > {threshold}].{one('sum()', 'prod()', 'norm()', 'cumsum(0)', 'softmax(0)', 'logsumexp(0)', 'sort(stable=True).values')}
mask: picked = {x}[{bools(s[0])}]\npicked - picked[{one(':1', '-1:')}]
mask: filled, where = {x} * 1, {bools(*s[: upto(len(s))])}\nfilled[where] {one('=', '+=', '*=')} {like}[where].flip(0)\nfilled
mask: torch.cat([{x}[{x} > {threshold}], {f(k)}, {x}[{x} < 0]])
masked_select: OP({t}, {mask})
nonzero argwhere: OP({one(m, n)})
where: torch.where({x} > {threshold})
unique unique_consecutive: OP({n} % 4, return_inverse={flag}, return_counts={flag}, dim={one(None, None, dim)})
bincount: OP({index(7, a)}, {one(None, fixed(a))}, {one(7, 9)})
bincount: OP({index(9, a)}.clamp(max=6))
one_hot: OP({index(9, a)} % 5)
repeat_interleave: OP({x}, {index(5, size)}.clamp(max=3), {dim})
repeat_interleave: counts = {index(3, x and size)}\n{x}.repeat_interleave(counts + counts.flip(0).neg() + 2, {dim}, output_size={2 * size})
tensor_split: OP({x}, {index(4, 2)}.cumsum(0), {dim})
tolist: {x} * sum(OP({index(4, k)}))
equal allclose: {x} * 2 if OP({x}, {one(x, like, f'{x}[..., :3]')}) else -{x}
is_nonzero: {x} * OP({index(2, 1)})
item: {x} * {one(f'{like}.detach().mean().item()', f'float({index(9, 1)})', f'len({x}[{x} > 0])')}
item: {x}[..., {one(':', '')}{count}{one('', ':')}]
item: {x}.narrow({dim}, {index(2)}, {size - 1})
item: {x}[..., None] * torch.arange({count})
item: {untied}.topk(min({count}, {size}), {dim}).values
item: {x}.roll({count}, {dim}) ** {one(1, f'int({index(3, 1)})')}
size: {x} / {size} + math.sqrt({a}) * {one(f'{size} % 3', f'({size} > 8)', f'max({size}, 9)')}
size: {x}[..., :int({s[-1]} * {one(0.3, 0.5, 0.75)})]
size: {x}[..., None] * torch.arange({one(0, 0.5, 1)}, {a}, {one(1, 0.5, 3)})
size: F.{one('avg', 'max')}_pool2d({x4}, {s[2:]})
size: F.interpolate({x4}, {[one(c, e, 2 * c), d]}, mode='{one('nearest', 'nearest-exact', 'bilinear', 'area')}')
size: F.pad({x}, (0, -{s[-1]} % 4)).unflatten(-1, (-1, 4))
condition: {x}.sin() if {test} else {x} * {y}
condition: {x}[..., :2] if {test} else {x}.exp()
condition: chosen = {x}\nif {test}:\n    chosen = chosen * {y}\nelif {test}:\n    chosen = chosen.tanh() + {y}\nchosen + 1
condition: chosen = {x} * 1\nif {test}:\n    chosen[{slices}] {one('=', '+=', '*=')} {f()}\n    if {test}:\n        chosen += {y}\nchosen
condition: chosen = {x2}\nif {test}:\n    chosen = chosen @ {f(b, c)}\nelse:\n    chosen = chosen.softmax(1)\nchosen * 2
condition: chosen, where = {x} * 1, {x} > {threshold}\nif where.any():\n    chosen[where] = chosen[where] - chosen[where].max()\nchosen
condition: max({x}.sum(), {y}.sum())
return: {function(f'if {own_test}:', '    return x.cos()', 'x = x * y', f'if {own_test}:', '    return x + y', 'return x.tanh()')}({x}, {y})
return: {function('for i in range(min(len(x), 5)):', '    if x[i].sum() > 0.5:', '        return y * x[i].sum()', '    y = y.sin()', 'return y')}({x}, {y})
loop: h = {x2}[0]\nfor row in {x2}[:20]:\n    h = (h * {f(b)} + row).tanh()\nh
loop: h = {x} * 2\nfactors = {f(named, *s[-1:])}\nfor factor in factors[:20]:\n    h = h * (1 + factor / 4){one('', '.detach()', '.sin()')}\nh.cos()
loop: parts = []\nfor i in range(min({x and size}, 12)):\n    parts.append({x}.select({dim}, i).sin() * i)\ntorch.{one('stack', 'cat')}(parts)
loop: h = {x}\nfor i in range({one(5, f'min({a}, 6)', count)}):\n    if {one(test, 'i % 2', f'h.sum() > {number}')}:\n        {one('break', 'continue')}\n    h = (h + {y}).sin()\nh + 1
loop: filled = torch.zeros_like({x2})\nfor i in reversed(range(min({b}, 9))):\n    filled[:, i] = {x2}[:, i] + filled.sum(1).sin()\nfilled
loop: sum(row.square() for row in {x}[:10])
"""
VARYING_TEMPLATES = read_templates(TEXT)
# What every such program is padded with.
VARYING_COMMON = "mask mask item size condition condition return loop loop"


def size_of(values, text):
    """A plain int if it is the same at all points."""
    return Size(values, text) if len(set(values)) > 1 else values[0]


def values_of(size):
    return size.values if isinstance(size, Size) else [size] * len(POINTS)


def arithmetic(function, sign, is_swapped=False):
    def method(*operands):
        a, b = reversed(operands) if is_swapped else operands
        if not isinstance(operands[1], int):
            return NotImplemented
        return size_of([*map(function, values_of(a), values_of(b))], f"({a} {sign} {b})")

    return method


class Size(int):
    """Its value at the first point. It is printed as the expression that gives it."""

    def __new__(cls, values, text):
        size = super().__new__(cls, values[0])
        size.values, size.text = values, text
        return size

    def __repr__(self):
        return self.text

    __add__, __radd__ = arithmetic(operator.add, "+"), arithmetic(operator.add, "+", True)
    __mul__, __rmul__ = arithmetic(operator.mul, "*"), arithmetic(operator.mul, "*", True)
    __sub__, __floordiv__ = arithmetic(operator.sub, "-"), arithmetic(operator.floordiv, "//")


NAMED_SIZES = [Size([point[name] for point in POINTS], name) for name in POINTS[0]]


class Function(nn.Module):
    """A module of the description's own, whose statements may return early."""

    def __init__(self, lines):
        super().__init__()
        self.module = {"inputs": ["x", "y"], "forward": [*lines]}

    def forward(self, x, y):
        scope = {"torch": torch}
        exec("\n    ".join(["def forward(x, y):", *self.module["forward"]]), scope)
        return scope["forward"](x, y)


class VaryingOperands(Operands):
    """A leaf is made at its largest, and sliced. `shapes` has each variable's at every point."""

    def __init__(self, rng, program, variables, shapes):
        super().__init__(rng, program.leaves, variables)
        self.layers, self.shapes = program.layers, shapes

    def upto(self, high, low=1):
        least = min(values_of(high))
        return super().upto(least, max(low, -least - 1))

    def shape(self, rank):
        shape = [min(size, 17) for size in super().shape(rank)]
        for axis in self.rng.sample(range(rank), min(rank, self.one(0, 1, 1, 1, 2, 2))):
            shape[axis] = self.one(*NAMED_SIZES)
        return shape

    def shape_of(self, name):
        axes = zip(*self.shapes[name], strict=True)
        return [size_of(sizes, f"{name}.shape[{axis}]") for axis, sizes in enumerate(axes)]

    def sliced(self, make, shape):
        """A copy's strides vary too."""
        leaf = make([max(values_of(size)) for size in shape])
        if not any(isinstance(size, Size) for size in shape):
            return leaf
        return f"{leaf}[{', '.join(f':{size}' for size in shape)}]{self.one('', '.clone()')}"

    def fresh(self, kind, shape, flavour=None):
        return self.sliced(lambda sizes: Operands.fresh(self, kind, sizes, flavour), shape)

    def fixed(self, *shape):
        return self.sliced(lambda sizes: Operands.fixed(self, *sizes), shape)

    def signs(self, *shape):
        return self.sliced(lambda sizes: Operands.signs(self, *sizes), shape)

    def index(self, high, *shape):
        most = max(*values_of(high), 1)
        leaf = self.sliced(lambda sizes: Operands.index(self, most, *sizes), shape)
        return f"({leaf} % {high})" if isinstance(high, Size) else leaf

    def distinct(self, *shape):
        axis = self.dim if len(shape) > 1 else 0
        keys = self.fixed(*(self.along(self.size) if len(shape) > 1 else [self.size]))
        return f"{keys}.argsort({axis}).narrow({axis}, 0, {shape[axis]})"

    def image(self, rank, channels=None):
        if channels is None:
            return super().image(rank)
        rows, length = NAMED_SIZES
        sides = [self.one(length, self.upto(6, 3)) for _ in range(rank)]
        return self.f(self.one(rows, 2) if rank < 3 else 2, channels, *sides)

    def function(self, *lines):
        name = f"layer{len(self.layers)}"
        self.layers[name] = ({}, Function(lines))
        return f"self.{name}"

    def condition_on(self, x):
        return self.one(
            f"{x}.sum() > 0",
            f"({x} > {self.threshold}).any()",
            f"{x}.numel() % 2 == 1",
            f"{self.one(*NAMED_SIZES)} > {self.upto(12)}",
            f"({x} > 0).sum() % 2",
        )

    # Some masks by it are empty, and some full.
    threshold = property(lambda self: self.one(-3, -0.5, 0.1, 0.1, 1, 2.2, 9))
    named = property(lambda self: self.one(*NAMED_SIZES))
    count = property(lambda self: f"int({self.bools(self.one(4, *NAMED_SIZES))}[:9].sum())")
    own_test = property(lambda self: self.one("x.sum() > 0", "x.numel() % 2", "(y > 1).any()"))

    @property
    def test(self):
        first, second = self.condition_on(self.x), self.condition_on(self.x)
        return self.one(
            first, first, f"not {first}", f"{first} and {second}", f"{first} or {second}"
        )
