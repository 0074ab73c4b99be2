"""What training programs commonly do, and the tracer cannot follow by itself."""

import copy
import math

import mlower
import pytest
import torch
import torch.nn.functional as F
import torchvision
from exporting import Function, described, follows_pytorch, plain_defaults
from torch import nn
from torch.autograd import Variable
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.optim import swa_utils

defaults = pytest.fixture(autouse=True)(plain_defaults)
DRAW_COUNT = 20_000


def packs_sequences():
    def forward(self, h):
        lengths = (h[:, :2] > 0).sum(1) + 1
        steps = h.view(4, 3, 2).masked_fill(
            torch.arange(3)[:, None] >= lengths[:, None, None], math.nan
        )
        packed = pack_padded_sequence(steps, lengths.cpu(), batch_first=True, enforce_sorted=False)
        packed, (_, cell) = self.lstm(packed)
        packed, last = self.gru(packed._replace(data=packed.data.sin()), cell[:1])
        whole, _ = pad_packed_sequence(packed, True, padding_value=0.5, total_length=3)
        short, counts = pad_packed_sequence(packed)
        return whole.flatten(1) + (last[0] + short.mean(0) / counts[:, None]).repeat(1, 3)

    return Function(forward, lstm=nn.LSTM(2, 2, bidirectional=True), gru=nn.GRU(4, 2))


def calls_what_the_tracer_takes_apart():
    def forward(self, h):
        image, classes = h.view(2, 1, 3, 4), h.argmax(1)
        pooled, places = F.max_pool2d(image, 2, return_indices=True)
        grid = F.affine_grid(h.view(4, 2, 3), [4, 1, 2, 2], align_corners=False)
        results = [
            F.adaptive_max_pool2d(image, 2)[1],
            F.max_unpool2d(pooled, places, 2),
            F.interpolate(image, (2, 2), mode="bilinear", antialias=True),
            grid * torch.bitwise_left_shift(1, classes[0] % 2),
            torch.tensordot(h, h, ([1], [1])),
            self.bag(classes, torch.tensor([0, 1])),
            self.cell(h),
            F.ctc_loss(h.view(4, 2, 3).log_softmax(2), classes.view(2, 2) % 2 + 1, (4, 4), (2, 1)),
            F.gaussian_nll_loss(h, h.flip(0), h.exp()) + F.poisson_nll_loss(h, h.square()),
            pad_sequence([h[:2], h], padding_value=1.0),
            torch.sparse.mm(self.edges, h),
            torch.tensor([h.data[0, 0], h.data[1, 1]]) * Variable(h[2, :2]),
            F.one_hot(torch.arange(4)).float() @ h,
        ]
        print(f"{h.mean():.3f} {h.mean().item():.3f}")
        return (
            h
            * sum((each * each.flatten().cumsum(0).view_as(each).cos()).mean() for each in results)
            / 9
        )

    cell, edges = nn.GRUCell(6, 2), torch.randn(3, 4).relu().to_sparse()
    cell.bias_hh.requires_grad_(False)
    return Function(forward, bag=nn.EmbeddingBag(6, 2), cell=cell, edges=edges)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, slope):
        return -slope


def asks_about_data():
    def forward(self, h):
        rows = h[(h[:, 0] > 0) | (torch.arange(4) < 3)]
        boxes = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4].exp()], 1)
        spread = torch.eye(2) + h[:2] @ h[:2].T
        normal = torch.distributions.MultivariateNormal(h[0, :2], spread, validate_args=True)
        total = rows.logsumexp(0) + torch.cdist(rows, h + 1).mean() + self.norm(rows).sin().mean(0)
        total = total + torchvision.ops.generalized_box_iou_loss(boxes, boxes + 0.1, "mean")
        gain = math.cos(h.detach().mean().item()) + isinstance(h.shape[0], int)
        is_positive = bool(h.sum() > 0)
        try:
            if is_positive or torch.equal(h, -h) or h.allclose(h + 1):
                total = total + F.mse_loss(Reversed.apply(h), h)
        except RuntimeError:
            pass
        if h.isnan().any():
            print(h)
            raise ValueError(f"NaN in {h}")
        return h * (total + normal.log_prob(h[1, :2])) * gain / 9

    return Function(forward, norm=nn.BatchNorm1d(6))


@pytest.mark.parametrize(
    "make", [packs_sequences, calls_what_the_tracer_takes_apart, asks_about_data]
)
@pytest.mark.large
def test_carried_over(make, tmp_path):
    follows_pytorch(make, tmp_path)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, nodes, batch):
        return self.fc(nodes["x/0"]).index_select(0, batch)


def test_a_step_with_autocast_a_scaler_and_an_average():
    def step(model, nodes, batch, y_, mixes=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=mixes):
            loss = F.mse_loss(model(nodes, batch), y_)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        model.average.update_parameters(model.fc)
        return loss

    model, scaler = Graph(), torch.amp.GradScaler("cpu")
    model.average = swa_utils.AveragedModel(
        model.fc, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8)
    )
    optimizer = torch.optim.RAdam(model.fc.parameters(), 0.1)
    inputs, y = (
        {"nodes": {"x/0": torch.randn(4, 3)}, "batch": torch.tensor([3, 0, 0, 1])},
        torch.randn(4, 2),
    )
    with pytest.warns(UserWarning, match="autocast is left out"):
        net = mlower.compile(
            model, inputs, targets={"y_": y}, optimizers=optimizer, train_step=step, verify=False
        )
    for _ in range(7):
        assert net.train_step(**inputs, y_=y) == pytest.approx(
            step(model, **inputs, y_=y, mixes=False).item(), rel=1e-4
        )
    torch.testing.assert_close(net.state_dict(), dict(model.state_dict()))


def test_a_step_that_reads_scaled_gradients_is_refused(tmp_path):
    def step(model, input):
        scaler.scale(loss := model(input).sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        return loss

    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(mlower.ExportError, match="unscale_"):
        described(nn.Linear(2, 2), tmp_path, inputs=torch.ones(2, 2), train_step=step)


def test_compile_explains_a_mistake_in_the_groups_at_the_users_line():
    model = nn.Linear(2, 2)
    given = {"loss": "output.sum()", "optimizers": torch.optim.SGD([model.bias]), "verify": False}
    with pytest.raises(mlower.ExportError, match=r"idioms\.py:\d+: `weight` is trainable"):
        mlower.compile(model, torch.ones(2, 2), **given)


def test_an_average_outside_the_model_is_named(tmp_path):
    def step(model, input):
        average.weight.data.lerp_(model.weight.data, 0.1)
        return (model(input) - average(input)).sum()

    average = copy.deepcopy(model := nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="not the model's: `.*average.weight`"):
        described(model, tmp_path, inputs=torch.ones(2, 2), train_step=step)


def test_scorers_may_have_their_own_names_for_an_output_and_a_target(tmp_path):
    given = {"inputs": torch.ones(2, 2), "targets": {"target": torch.ones(2, 2)}}
    metrics = {"gap": lambda pred, y: (pred - y).mean()}
    document = described(nn.Linear(2, 2), tmp_path, loss=F.cross_entropy, metrics=metrics, **given)
    assert "output" in str(document["loss"]) and "input" not in str(document["loss"])
    assert document["metrics"]["gap"] == ["return (output - target).mean()"]
    with pytest.raises(mlower.ExportError, match="takes `y_true`"):
        described(nn.Linear(2, 2), tmp_path, loss=lambda y_true, y_pred: y_true.sum(), **given)


class Draws(nn.Module):
    def forward(self, alpha):
        gamma, beta = torch.distributions.Gamma(alpha, 2), torch.distributions.Beta(alpha, 1)
        return gamma.sample((DRAW_COUNT,)), beta.sample((DRAW_COUNT,))


def test_gamma_and_beta_draws_have_their_distributions():
    """By Kolmogorov and Smirnov's test, which right draws fail once in 100,000 seeds."""
    alpha = torch.tensor([0.2, 1.0, 7.5])
    gamma, beta = mlower.compile(Draws(), alpha, verify=False)(alpha).values()
    for shares in (torch.special.gammainc(alpha, 2 * gamma), beta**alpha):
        distance = shares.sort(0).values - torch.linspace(0, 1, DRAW_COUNT)[:, None]
        assert distance.abs().max() < 2.5 / math.sqrt(DRAW_COUNT)


def test_vmap(tmp_path):
    def forward(self, h):
        def each(row, matrix):
            return torch.outer(row, row).sum(0) @ matrix, self.fc(row)

        first, second = torch.vmap(each, in_dims=(0, None), out_dims=(0, 1))(h, self.fc.weight)
        return first / 10 + second.T

    follows_pytorch(lambda: Function(forward), tmp_path)
