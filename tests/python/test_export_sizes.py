"""Sizes that vary, shapes and conditions from data, and caches, through `mlower.export`."""

import math

import mlower
import pytest
import torch
import torch.nn.functional as F
from exporting import Function, described, plain_defaults
from support import MLOWER, run
from torch import nn
from torch.export import Dim

defaults = pytest.fixture(autouse=True)(plain_defaults)
close = torch.testing.assert_close
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.head = nn.Parameter(torch.randn(9, 4)), nn.Linear(4, 3)

    def forward(self, x):
        length = x + self.positions[: x.shape[1]]
        return self.head(length.cumsum(1) * length / x.shape[1])


def test_sizes_vary_in_training_and_inference():
    def loss(output, tags):
        return F.cross_entropy(output.flatten(0, 1), tags.flatten())

    model, axes = Tagger(), {0: Dim("batch", max=3), 1: Dim("length", min=1, max=9)}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    net = mlower.compile(
        model,
        torch.randn(1, 5, 4),
        targets={"tags": torch.randint(3, (1, 5))},
        loss=loss,
        optimizers=optimizer,
        dynamic_shapes={"x": axes, "tags": axes},
    )
    for shape in ((3, 9), (1, 1), (2, 4)):
        x, tags = torch.randn(*shape, 4), torch.randint(3, shape)
        close(net(x), model(x).detach(), **TOLERANCE)
        optimizer.zero_grad()
        loss(model(x), tags).backward()
        optimizer.step()
        net.train_step(x, tags)
    close(net.state_dict(), dict(model.state_dict()), **TOLERANCE)


def repeats(x, count):
    for _ in range(count):
        x = x * 2
    return x


LENGTH = {"x": {0: Dim("length", min=1, max=9)}}
BAD_SIZES = {
    "no bound": (lambda self, x: x, {"x": {0: Dim("length")}}, "has no `max`"),
    "no input": (lambda self, x: x, {"y": {}}, "names `y`"),
    "no axis": (lambda self, x: x, {"x": {2: Dim.STATIC}}, "axis 2"),
    "example outside": (lambda self, x: x, {"x": [Dim("length", max=3)]}, "from 1 to 3"),
    "decided": (lambda self, x: x[:, 0] if len(x) > 3 else x, LENGTH, r"sizes\.py:\d+.*one rank"),
    "decided at 1": (lambda self, x: -x[0] if len(x) == 1 else x, LENGTH, "at length=1"),
    "iterated": (lambda self, x: sum(list(x)), LENGTH, "holds only where"),
    "no value": (lambda self, x: x * math.atan(len(x)), LENGTH, "the value of a size"),
    "no most turns": (lambda self, x: repeats(x, int(x[0, 0])), LENGTH, "assert count <= 8"),
}


@pytest.mark.parametrize("name", BAD_SIZES)
def test_sizes_that_cannot_vary_are_refused(name, tmp_path):
    function, shapes, words = BAD_SIZES[name]
    with pytest.raises(mlower.ExportError, match=words):
        mlower.export(
            Function(function), tmp_path / "net.json", torch.randn(5, 6), dynamic_shapes=shapes
        )


def asks_about_data(self, x):
    count, last = int((x[:, 0] > 0).sum()), -1
    assert 0 <= count <= 4
    for last in range(1, count, 2):
        x = x + last
    return x * float(x.mean()) + int(x[0, 1] * 3) + last


def asks_about_a_size(self, x):
    length, total = x.shape[0], x[0]
    for index in range(2, length):
        total = total.tanh() + x[index]
    if length == 1:
        total = -total
    total = total / math.sqrt(length) + int(length * 0.7)
    return total + (x[-2:] if 2 < x.shape[0] < 9 else x).sum(0)


@pytest.mark.parametrize("function", [asks_about_data, asks_about_a_size])
def test_python_may_ask_for_numbers(function):
    model, shapes = Function(function), {"x": {0: Dim("length", min=1, max=4)}}
    net = mlower.compile(model, torch.randn(2, 6), dynamic_shapes=shapes, verify=False)
    for length in range(1, 5):
        for x in (torch.randn(length, 6), torch.rand(length, 6)):
            close(net(x), model(x), **TOLERANCE)


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.register_buffer("calls", torch.zeros(()))

    def route(self, x):
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where((x[:, 0] > 0) == index)
            if len(rows) == 0:
                continue
            y[rows] = expert(x[rows])
        return y

    def squash(self, x):
        if x.mean() > 1:
            return x.tanh()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    def forward(self, x):
        if (x > 1000).any():
            raise ValueError("too large")
        count, scale = (x[:, 1] > 0).sum().item(), 1.0
        torch._check(count >= 0)
        if count > 1 and not (x < 0).all():
            self.calls = self.calls + 1
            scale = 0.3
        kept = F.dropout(x, 0.0)[x[:, 2] > 0] if x[0, 0] > 0 else x
        kept = kept * len(x.argmax(1).unique())
        return self.squash(self.route(x)) * scale + x[:count].sum(0) + self.calls, kept


def test_masks_numbers_and_conditions():
    model, x = Picky(), torch.randn(5, 6)
    net = mlower.compile(model, x)
    for each in (x, -x, x.abs() * 9, -x.abs(), x.abs() * -9):
        close(tuple(net(each).values()), tuple(k.detach() for k in model(each)), **TOLERANCE)
    with pytest.raises(mlower.Error, match="too large"):
        net(x + 2000)
    assert "_mlower_ways" not in globals()


def test_the_self_check_takes_a_way_that_the_example_does_not(tmp_path):
    def rarely_wrong(self, x):
        return x + torch.compiler.is_exporting() if x.abs().max() > 8 else x

    with pytest.raises(mlower.ExportError, match="differs from PyTorch's"):
        mlower.export(Function(rarely_wrong), tmp_path / "net.json", torch.randn(4, 6))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(6, 6)

    def forward(self, x):
        h, states, positive = x[0], [], [x[:1]]
        for t, row in enumerate(x):
            h = self.cell(h + row * t).tanh()
            states.append(h)
            if row[0] < 0:
                continue
            positive.append(h.expand(2, 6))
        positive.append(torch.stack([column.sin() for column in x.T.unbind(1)]))
        positive.append(torch.cat([x[t, None] * t for t in range(0, len(x), 2)]))
        return (
            F.avg_pool1d(torch.stack(states, dim=1), 1) * x.T + torch.cat(positive).cumsum(0).sum()
        )


class Backwards(nn.Linear):
    def forward(self, x):
        total, returns, earlier, later = 0, torch.zeros_like(x), [], []
        for t in reversed(range(len(x))):
            returns[t] = total = super().forward(x[t]) + total / 2
            earlier.insert(0, total * t)
        for count, (row, scale) in enumerate(zip(reversed(x), (2, 3), strict=False), 1):
            total = total * scale + row * count
        for t in range(len(x) - 1, -1, -1):
            later += [x[t, None] + total]
        return returns + torch.stack(earlier) * torch.cat(later[::-1])


@pytest.mark.parametrize("make", [Recurrent, lambda: Backwards(6, 6)])
def test_a_loop_of_varying_length_fills_a_list(make):
    model, shapes = make(), {"x": {0: Dim("length", min=1, max=3)}}
    net = mlower.compile(model, torch.randn(2, 6), dynamic_shapes=shapes, verify=False)
    for length in range(1, 4):
        for x in (torch.randn(length, 6), torch.rand(length, 6), -torch.rand(length, 6)):
            close(net(x), model(x).detach(), **TOLERANCE)


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

    def forward(self, x, task):
        x = self.heads[task[0]](x) * (0.5, 2.0, 3.0)[task[1].item()]
        if x.sum().item() > 0:
            x = x * min(1.0, x.amax().item())
        total = 0
        for _ in range(3):
            if x.abs().max() < 1:
                break
            x, total = x / 2, total + x.mean()
        x = x * (1 if total > 0 else 0.5) + total + sum(v for v in x[0] if v > 0)
        return sum(x[task == each].mean(0) * n for n, each in enumerate(task.unique(), 1))


def test_data_choose_a_layer():
    model, x = Tasks(), torch.randn(2, 2)
    net = mlower.compile(model, (x, torch.arange(2)), verify=False)
    for task in torch.tensor([[0, 1], [1, 1], [2, -1], [-3, 0]]):
        for rows in (x, -4 * x):
            close(net(rows, task), model(rows, task).detach(), **TOLERANCE)
    with pytest.raises(mlower.Error, match="out of range for 3 items"):
        net(x, [3, 0])


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda self, h: h - h.mean(0) if len(h) > 1 else h, 2, 1),
        (lambda self, h: h if len(h) < 2000 else -h, 1999, 2000),
        (lambda self, h: torch.cat([part.softmax(0) for part in h.split(4096)]), 4096, 4097),
    ],
)
def test_a_batch_that_takes_another_way_is_refused(function, good, bad, tmp_path):
    described(Function(function), tmp_path, inputs=torch.randn(4, 6))
    run(MLOWER, "check", tmp_path / "net.json", "--set", f"batch={good}")
    with pytest.raises(mlower.Error, match="acts otherwise at this batch size"):
        mlower.load(tmp_path / "net.json", set={"batch": bad})


def breaks(self, x):
    while True:
        if x.sum() > 0:
            break
        x = x + 1
    return x


def never_ends(self, x):
    for _ in range(10**6):
        if (x := x / 2).sum() < 1:
            break
    return x


def freezes(self, x):
    if x.sum() > 0:
        self.fc.requires_grad_(False)
    return self.fc(x)


def inserts(self, x):
    parts = [x]
    for _ in range(1):
        if x.sum() > 0:
            parts.insert(1, x)
    return sum(parts)


def sums_a_partial_list(self, x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x)
    return sum(parts)


def appends_to_an_alias(self, x):
    parts = alias = [x]
    if x.sum() > 0:
        parts.append(x)
    return torch.cat(alias)


def may_be_none(self, x):
    bias = None
    for _ in range(1):
        if x.sum() > 0:
            bias = x
    return x if bias is None else x + bias


@pytest.mark.parametrize(
    ("function", "offset", "words"),
    [
        (breaks, 2, "`break`"),
        (never_ends, 1, "a bound of at most 1024"),
        (freezes, 1, "changes `requires_grad`"),
        (inserts, 3, "changes `parts"),
        (sums_a_partial_list, 4, "`torch.stack` or `torch.cat`"),
        (appends_to_an_alias, 2, "changes `"),
        (may_be_none, 3, "`bias` is needed"),
    ],
)
def test_other_ways_are_refused_at_their_condition(function, offset, words, tmp_path):
    code = function.__code__
    with pytest.raises(mlower.ExportError, match=f":{code.co_firstlineno + offset}: .*{words}"):
        described(Function(function), tmp_path, inputs=torch.randn(4, 6))
    assert function.__code__ is code


@pytest.mark.large
def test_a_decoder_keeps_its_cache():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.2
    )
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 12))
    shapes = {"input_ids": {1: Dim("length", min=1, max=8)}}
    net = mlower.compile(model, ids[:, :4], ["logits"], dynamic_shapes=shapes, cache=12)
    expected = model(ids).logits.detach()
    close(
        torch.cat([net(k) for k in ids[:, :10].split([8, 1, 1], 1)], 1),
        expected[:, :10],
        **TOLERANCE,
    )
    with pytest.raises(mlower.Error, match="12 positions"):
        net(ids[:, :3])
    with pytest.raises(mlower.Error, match="index 50"):
        net([[50]])
    with pytest.raises(mlower.Error, match="rewind"):
        net.run("rewind", position=[11])
    close(net(ids[:, 10:]), expected[:, 10:], **TOLERANCE)
    net.run("rewind", position=[5])
    close(net(ids[:, 5:]), expected[:, 5:], **TOLERANCE)


@pytest.mark.large
def test_an_encoder_takes_sources_of_any_length():
    import transformers

    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=2
    )
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(50, (2, 6))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "decoder_input_ids": ids[:, :2]}
    source, length = {1: Dim("source", min=1, max=9)}, {1: Dim("length", min=1, max=4)}
    shapes = {"input_ids": source, "attention_mask": source, "decoder_input_ids": length}
    net = mlower.compile(model, inputs, ["logits"], dynamic_shapes=shapes, cache=8, verify=False)
    with pytest.raises(mlower.Error, match="`encode`"):
        net(ids[:, :1])
    for count in (9, 3):
        mask = (torch.arange(count) < torch.tensor([[count], [2]])).long()
        given = {"input_ids": torch.randint(50, (2, count)), "attention_mask": mask}
        net.run("encode", **given)
        got = torch.cat([net(part) for part in ids.split([4, 1, 1], 1)], 1)
        close(got, model(**given, decoder_input_ids=ids).logits.detach(), **TOLERANCE)
