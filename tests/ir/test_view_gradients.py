"""Gradients through random strided views, inserts and matmuls, before any back end sees them.

PyTorch differentiates the forward values; the same interpreter then runs mlower's backward values.
"""

import json
import math
import random

import pytest
import torch
from text_ir import as_list, read_values, run_passes


def places(shape, offset, strides):
    index = torch.tensor(offset)
    for size, stride in zip(shape, strides, strict=True):
        index = index[..., None] + torch.arange(size) * stride
    return index


def view_places(value, shape):
    attributes = value.attributes
    return places(shape, int(attributes.get("offset", 0)), json.loads(attributes["strides"]))


def matmul(value, x, y):
    batch, inner = int(value.attributes.get("batch", 0)), int(value.attributes["inner"])
    count, depth = math.prod(x.shape[:batch]), math.prod(y.shape[batch : batch + inner])
    return (x.reshape(count, -1, depth) @ y.reshape(count, depth, -1)).reshape(value.shape)


def inserted(value, base, part):
    index = view_places(value, part.shape).reshape(-1)
    return base.reshape(-1).index_put((index,), part.reshape(-1)).reshape(base.shape)


def axis(value):
    return int(value.attributes["axis"])


OPERATIONS = {
    "constant": lambda v: torch.full(v.shape, v.number, dtype=torch.float64),
    "iota": lambda v: torch.arange(v.shape[0]),
    "add": lambda v, x, y: x + y,
    "mul": lambda v, x, y: x * y,
    "view": lambda v, x: x.reshape(-1)[view_places(v, v.shape)],
    "insert": inserted,
    "concat": lambda v, *parts: torch.cat(parts, axis(v)),
    "reduce": lambda v, x: x.sum(json.loads(v.attributes["axes"]), keepdim=True),
    "gather": lambda v, x, index: x.gather(axis(v), index),
    "scatter": lambda v, x, index, update: x.scatter_add(axis(v), index, update),
    "matmul": matmul,
}


class Writer:
    """A random program. Every result adds a randomly weighted term to the loss."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.shapes, self.given, self.globals, self.loads = [], {}, {}, [], {}
        self.pool = [self.parameter(self.shape(4)) for _ in range(2)]
        self.loss = self.emit("constant 0.0", [])

    def shape(self, most_axes):
        return self.random.choices([1, 2, 2, 3, 4, 6], k=self.random.randint(0, most_axes))

    def emit(self, text, shape, dtype="f64"):
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text} : {dtype}{as_list(shape)}")
        self.shapes[name] = list(shape)
        return name

    def input(self, tensor, dtype="f64"):
        name = f"x{len(self.given)}"
        self.given[name] = tensor
        return self.emit(f'input "{name}"', tensor.shape, dtype)

    def parameter(self, shape):
        name = f"p{len(self.given)}"
        self.given[name] = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        self.globals.append(
            f'global "{name}" : f64{as_list(shape)} kind=parameter device=cpu group=0'
        )
        self.loads[name] = self.emit(f'load "{name}"', shape)
        return self.loads[name]

    def view(self, base, shape, offset, strides):
        return self.emit(f"view {base} offset={offset} strides={as_list(strides)}", shape)

    def use(self, name):
        shape = self.shapes[name]
        weights = self.input(torch.randn(shape, dtype=torch.float64))
        term = self.emit(f"matmul {name}, {weights} inner={len(shape)}", [])
        self.loss = self.emit(f"add {self.loss}, {term}", [])
        self.pool.append(name)

    def layout(self, base):
        """The base as a tensor of its own places, reshaped and permuted."""
        count = math.prod(self.shapes[base])
        shape = self.shapes[base] if self.random.random() < 0.6 else [count]
        if count % 2 == 0 and self.random.random() < 0.3:
            shape = self.random.choice([[2, count // 2], [count // 2, 2]])
        order = self.random.sample(range(len(shape)), len(shape))
        return torch.arange(count).reshape(shape).permute(order)

    def slices(self, base):
        """Views along one axis: mostly side by side, with some gaps, repeats and overlaps."""
        whole = torch.atleast_1d(self.layout(base))
        along, start, parts = self.random.randrange(whole.dim()), 0, []
        while start < whole.shape[along] and len(parts) < 6:
            size = self.random.randint(1, min(2, whole.shape[along] - start))
            parts.append(whole.narrow(along, start, size))
            start += self.random.choice([size] * 6 + [0, 1, size + 1])
        if self.random.random() < 0.3:
            self.random.shuffle(parts)
        return [(part.shape, part.storage_offset(), part.stride()) for part in parts]

    def any_view(self, base, shape):
        """Strides may be zero, negative and overlapping."""
        room, strides = math.prod(self.shapes[base]) - 1, [0] * len(shape)
        for i in self.random.sample(range(len(shape)), len(shape)):
            strides[i] = self.random.randint(0, min(12, room // max(shape[i] - 1, 1)))
            room -= strides[i] * (shape[i] - 1)
        offset = self.random.randint(0, room)
        for i in range(len(shape)):
            if self.random.random() < 0.2:
                offset, strides[i] = offset + strides[i] * (shape[i] - 1), -strides[i]
        return self.view(base, shape, offset, strides)

    def read_anyhow(self, base):
        self.use(self.any_view(base, self.shape(4)))

    def read_wide_windows(self, _):
        self.use(self.view(self.parameter([140]), [70, 70], 1, [1, 1]))

    def read_slices(self, base):
        for view in self.slices(base):
            self.use(self.view(base, *view))

    def write_slices(self, base):
        for shape, offset, strides in self.slices(base):
            source = self.random.choice([base, self.parameter(shape)])
            part = self.any_view(source, shape)
            where = f"offset={offset} strides={as_list(strides)}"
            base = self.emit(f"insert {base}, {part} {where}", self.shapes[base])
        self.use(base)

    def gather(self, base):
        if shape := self.shapes[base]:
            along = self.random.randrange(len(shape))
            index = torch.randint(shape[along], [*shape[:along], 3, *shape[along + 1 :]])
            self.use(
                self.emit(f"gather {base}, {self.input(index, 'i64')} axis={along}", index.shape)
            )

    def operand(self, shape):
        if self.random.random() < 0.5:
            return self.any_view(self.random.choice(self.pool), shape)
        order = self.random.sample(range(len(shape)), len(shape))
        stored = torch.empty([shape[i] for i in order])
        strides = [stored.stride(order.index(i)) for i in range(len(shape))]
        return self.view(self.parameter(stored.shape), shape, 0, strides)

    def multiply(self, _):
        batch, rows, inner, columns = (self.shape(2) for _ in range(4))
        shapes = [batch + rows + inner, batch + inner + columns]
        operands = [self.operand(shape) for shape in shapes]
        changing = self.random.randrange(2)
        for _ in range(self.random.choice([1, 4])):
            operands[changing] = self.operand(shapes[changing])
            text = f"matmul {', '.join(operands)} batch={len(batch)} inner={len(inner)}"
            self.use(self.emit(text, batch + rows + columns))

    def program(self):
        steps = [self.read_anyhow, self.read_slices, self.write_slices, self.gather, self.multiply]
        for step in self.random.choices([*steps, self.read_wide_windows], [9] * 5 + [1], k=12):
            step(self.random.choice(self.pool))
        return [
            'program "p" stage=placed home=cpu',
            'group "all" type=SGD',
            *self.globals,
            "entry train {",
            *self.lines,
            f'output "loss" {self.loss}',
            "%one = constant 1.0 : f64[]",
            f"%back = backward {self.loss}, %one",
            *(f"%d{name} = gradient %back, {load}" for name, load in self.loads.items()),
            *(f'output "{name}.grad" %d{name}' for name in self.loads),
            "}",
        ]


@pytest.mark.parametrize("seed", range(30))
def test_random_movement(seed, tmp_path):
    torch.manual_seed(seed)
    writer = Writer(seed)
    done = run_passes(writer.program(), tmp_path, "autodiff")
    assert done.returncode == 0, done.stderr
    tensors, results = {}, {}
    for value in read_values(done.stdout):
        args = [tensors[id(arg)] for arg in value.args]
        if value.op == "output":
            results[value.subject] = args[0]
        elif value.op in ("input", "load"):
            tensors[id(value)] = writer.given[value.subject]
        else:
            tensors[id(value)] = OPERATIONS[value.op](value, *args)
    results.pop("loss").backward()
    expected = {
        f"{k}.grad": torch.zeros_like(v) if v.grad is None else v.grad
        for k, v in writer.given.items()
        if v.requires_grad
    }
    torch.testing.assert_close(results, expected)
