"""What the holes of a template stand for."""

import math
from functools import cached_property

import torch

SIZES = [1, 2, 2, 3, 3, 4, 5, 7, 8, 9]
LONG = [16, 17, 31, 33, 64, 67, 130, 257, 1031]

# How the elements of a fresh tensor of floats are drawn.
FLAVOURS = {
    "plain": 12,
    "ties": 2,  # halves, and so zeros too
    "equal": 1,  # along one axis
    "zeros": 1,
    "subnormal": 1,
    "infinite": 1,
}


def describes(kind, tensor):
    is_integer = tensor.dtype in (torch.int64, torch.int32, torch.uint8)
    return {
        "float": tensor.dtype == torch.float32,
        "complex": tensor.is_complex(),
        "int": is_integer,
        "mask": tensor.dtype == torch.bool,
        "any": not tensor.is_complex(),
    }[kind]


class Operands(dict):
    """The namespace of one statement. Cached members have one value throughout it."""

    def __init__(self, rng, leaves, variables):
        super().__init__()
        self.rng, self.leaves, self.variables = rng, leaves, variables
        self.sizes, self.s = {}, []

    def fill(self, template):
        return eval(f'f"""{template}"""', self)

    def __getitem__(self, name):
        """`a` to `e` are sizes; `x1` to `x5` are subjects of that rank, and set them."""
        if name in tuple("abcde"):
            return self.sizes.setdefault(name, self.shape(1)[0])
        if name[0] == "x" and name[1:].isdigit():
            return self.subject("float", int(name[1:]))
        if not hasattr(type(self), name) and name != "s":
            raise KeyError(name)
        return getattr(self, name)

    def one(self, *choices):
        return self.rng.choice(choices)

    def upto(self, high, low=1):
        return self.rng.randint(low, high)

    def shape(self, rank):
        shape = self.rng.choices(SIZES[: 10 if rank < 4 else 8], k=rank)
        for axis in range(rank):
            if self.rng.random() < 0.15 and math.prod(shape) * (size := self.one(*LONG)) < 12_000:
                shape[axis] = size
        return shape

    def shape_of(self, name):
        return list(self.variables[name].shape)

    def leaf(self, tensor, trains=False):
        name = f"{'w' if trains else 'u'}{len(self.leaves)}"
        self.leaves[name] = tensor.requires_grad_(trains)
        return name

    def flavoured(self, x, flavour):
        some = torch.rand(x.shape) < self.one(0.1, 0.5)
        if flavour == "ties":
            return (x * 2).round() / 2
        if flavour == "equal" and x.dim():
            return x.narrow(self.rng.randrange(x.dim()), 0, 1).expand(x.shape).contiguous()
        if flavour == "infinite":
            return x.masked_fill(some, self.one(math.inf, -math.inf, -math.inf))
        factor = {"zeros": 0.0, "subnormal": 2.0**-130}.get(flavour, 1.0)
        return torch.where(some, x * factor, x)

    def fresh(self, kind, shape, flavour=None):
        """Some are stored with their axes in another order."""
        order = list(range(len(shape)))
        if self.rng.random() < 0.2:
            self.rng.shuffle(order)
        stored = [shape[order.index(axis)] for axis in range(len(shape))]
        if kind == "any":
            kind = self.one("float", "float", "double", "int", "int", "mask")
        if kind == "mask":
            name = self.leaf(torch.rand(stored) < 0.6)
        elif kind == "int":
            dtype = self.one(torch.int64, torch.int64, torch.int32, torch.uint8)
            name = self.leaf(torch.randint(-9 * dtype.is_signed, 10, stored, dtype=dtype))
        elif kind == "complex":
            name = self.leaf(torch.randn(stored, dtype=torch.complex64), self.rng.random() < 0.85)
        else:
            flavour = flavour or self.rng.choices([*FLAVOURS], FLAVOURS.values())[0]
            x = torch.randn(stored, dtype=torch.float32 if kind == "float" else torch.float64)
            # A step shows a parameter's gradient only where the parameter is finite.
            trains = flavour != "infinite" and self.rng.random() < 0.85
            name = self.leaf(self.flavoured(x, flavour), trains)
        return name if order == sorted(order) else f"{name}.permute({order})"

    def subject(self, kind, rank=None):
        """Mostly the latest variable that fits."""
        fitting = [
            name
            for name, tensor in self.variables.items()
            if describes(kind, tensor) and rank in (None, tensor.dim())
        ]
        if fitting and self.rng.random() < 0.9:
            name = self.one(fitting[-1], self.rng.choice(fitting))
            self.s = self.shape_of(name)
        else:
            self.s = self.shape(self.one(0, 1, 1, 2, 2, 2, 3, 3, 4) if rank is None else rank)
            name = self.shaped(kind, self.s)
        self.sizes.update(zip("abcde", self.s, strict=False))
        return name

    def shaped(self, kind, shape):
        count = math.prod(shape)
        fitting = [
            k for k, v in self.variables.items() if describes(kind, v) and v.numel() >= count
        ]
        if not fitting or self.rng.random() < 0.5:
            return self.fresh(kind, list(shape))
        name = self.rng.choice(fitting)
        if list(self.variables[name].shape) == list(shape):
            return name
        part = f".flatten()[-{count}:]" if self.variables[name].numel() > count else ""
        return f"{name}{part}.reshape({list(shape)})"

    def broadcastable(self):
        shape = self.s[self.one(0, 0, self.upto(len(self.s), 0)) :]
        return [self.one(size, size, size, 1) for size in shape]

    # Subjects, which set the shape `s`: a float32, any real tensor, integers, a mask, a complex one.
    x = cached_property(lambda self: self.subject("float"))
    t = cached_property(lambda self: self.subject("any"))
    n = cached_property(lambda self: self.subject("int"))
    m = cached_property(lambda self: self.subject("mask"))
    z = cached_property(lambda self: self.subject("complex"))
    # The subject's range narrowed for a domain, or its ties broken.
    positive = property(lambda self: f"({self.x}.abs() + 0.3)")
    unit = property(lambda self: f"({self.x}.sigmoid() * 0.9 + 0.05)")
    untied = property(
        lambda self: f"({self.x}.clamp(-99, 99) + {self.fresh('float', self.s, 'plain')})"
    )
    # Partners of the subject.
    like = property(lambda self: self.shaped("float", self.s))
    y = property(lambda self: self.shaped("float", self.broadcastable()))
    other = property(lambda self: self.shaped("any", self.broadcastable()))
    ints = property(lambda self: self.shaped("int", self.broadcastable()))
    mask = property(lambda self: self.shaped("mask", self.broadcastable()))
    # Plain values.
    flag = property(lambda self: self.one(False, True))
    number = property(lambda self: self.one(-2, 1, 3, -0.7, 0.25, 0.5, 1.5))
    reduction = property(lambda self: self.one("'mean'", "'sum'", "'none'"))
    dtype = property(
        lambda self: "torch." + self.one("float32", "float64", "int64", "int32", "bool")
    )
    g = cached_property(lambda self: self.upto(3))
    k = cached_property(lambda self: self.upto(3))
    # An axis of the subject, its size, and several axes.
    dim = cached_property(
        lambda self: self.rng.randrange(-len(self.s), len(self.s)) if self.s else 0
    )
    size = property(lambda self: self.s[self.dim] if self.s else 1)
    dims = property(lambda self: tuple(self.order[: self.upto(max(len(self.s), 1))]))
    order = property(lambda self: self.rng.sample(range(len(self.s)), len(self.s)))

    def f(self, *shape):
        return self.shaped("float", shape)

    def fixed(self, *shape):
        """Positive, and with no gradient."""
        return self.leaf(torch.rand(shape) + 0.2)

    def maybe(self, *shape):
        return self.f(*shape) if self.flag else None

    def bools(self, *shape):
        return self.shaped("mask", shape)

    def signs(self, *shape):
        return self.leaf(torch.randint(2, shape) * 2 - 1)

    def index(self, high, *shape):
        return self.leaf(torch.randint(high, shape))

    def along(self, size):
        """The subject's shape, with another size on its axis."""
        return [size if axis == self.dim % len(self.s) else n for axis, n in enumerate(self.s)]

    def distinct(self, *shape):
        """Indices into the subject's axis that do not repeat along it."""
        axis = self.dim if len(shape) > 1 else 0
        full = self.along(self.size) if len(shape) > 1 else [self.size]
        return self.leaf(torch.rand(full).argsort(axis).narrow(axis, 0, shape[axis]).contiguous())

    def window(self, rank, high=3, low=1):
        """One number, or one for each axis."""
        return self.one(self.upto(high, low), tuple(self.upto(high, low) for _ in range(rank)))

    def image(self, rank, channels=None):
        """A batch with `rank` spatial axes."""
        if channels is None:
            return self.subject("float", rank + 2)
        sides = [self.upto(12 // rank + 5, 3) for _ in range(rank)]
        return self.f(self.upto(3), channels, *sides)

    @cached_property
    def slices(self):
        """A basic index into the subject."""

        def item(size):
            start, step = self.upto(size - 1, -size), self.upto(3)
            return self.one(
                ":", start, f"{start}:", f":{self.upto(size)}", f"{start}::{step}", "None, :"
            )

        count = self.upto(len(self.s), 0)
        if self.flag:
            return ", ".join(["...", *(str(item(size)) for size in self.s[count:])])
        return ", ".join(str(item(size)) for size in self.s[:count]) or "None"
