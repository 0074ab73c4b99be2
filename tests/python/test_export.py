"""Small PyTorch modules through `mlower.export`, against the modules themselves."""

import json

import pytest
import torch
import torch.nn.functional as F
from exporting import Function, check, described, plain_defaults
from mlower import ExportError, export
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, attempt, losses, run
from torch import nn

pytestmark = pytest.mark.large
defaults = pytest.fixture(autouse=True)(plain_defaults)


class LooseHeads(nn.Module):
    """Would fail on a GPU twice over in PyTorch: a plain list of layers, and a host tensor."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(5, 6)
        self.heads = [nn.Linear(6, 3) for _ in range(4)]

    def forward(self, x):
        out = torch.zeros(x.shape[0], len(self.heads), 3)
        for i, head in enumerate(self.heads):
            out[:, i] = head(self.trunk(x).tanh())
        return out


def test_loose_layers_train_and_reach_the_gpu(tmp_path):
    model, inputs = LooseHeads(), {"x": torch.randn(8, 5)}
    with pytest.warns(UserWarning, match=r"`heads\.0`.*nn\.ModuleList"):
        path = check(
            model, inputs, tmp_path, loose={"heads": nn.ModuleList(model.heads)}, verify=True
        )
    assert run(MLOWER, "check", path, "--device", "cuda", "--set", "batch=3").stderr == ""


def test_layers_that_an_optimizer_missed_are_told_their_cure(tmp_path):
    model = LooseHeads()
    training = {"loss": "output.sum()", "optimizers": torch.optim.SGD(model.parameters())}
    with pytest.warns(UserWarning, match="plain list"):
        described(model, tmp_path, inputs=torch.ones(2, 5), **training)
    assert "nn.ModuleList" in attempt(MLOWER, "check", tmp_path / "net.json").stderr


def test_mixed_optimizers_are_caught(tmp_path):
    model, path = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), tmp_path / "net.json"
    optimizers = [
        torch.optim.AdamW(model[1].parameters(), fused=True),
        torch.optim.AdamW(model[0].parameters()),
    ]
    ids = torch.arange(6)
    training = {"targets": {"y": ids}, "loss": "F.cross_entropy(output, y)"}
    export(model, path, inputs={"input": ids}, optimizers=optimizers, **training)
    assert "error[mixed-optimizer-groups]" in attempt(MLOWER, "check", path).stderr


def test_dropout_follows_the_mode(tmp_path):
    model, x = nn.Sequential(nn.Linear(1, 4000), nn.Dropout(0.5)).eval(), torch.ones(2, 1)
    training = {"loss": "(output == 0).float().mean() + 1e-9 * output.sum()"}
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1)]
    export(model, tmp_path / "net.json", inputs={"input": x}, optimizers=optimizers, **training)
    binary, log = tmp_path / "net", tmp_path / "log.jsonl"
    run(MLOWER, "build", tmp_path / "net.json", "-o", binary, "--device", DEVICE)
    save_file({"input": x}, tmp_path / "data.safetensors")
    files = ["--weights", tmp_path / "net.safetensors", "--data", tmp_path / "data.safetensors"]
    run(binary, "train", *files, "--log", log)
    assert losses(log).item() == pytest.approx(0.5, abs=0.05)
    assert json.loads(run(binary, "eval", *files, "--json").stdout)["loss"] < 0.01


class Halves(nn.Module):
    def forward(self, x):
        while x.sum() > 1:
            x = x / 2
        return x


def test_a_loop_on_data_names_its_line(tmp_path):
    line = Halves.forward.__code__.co_firstlineno + 1
    with pytest.raises(ExportError, match=rf"test_export\.py\D+{line}\b"):
        export(Halves(), tmp_path / "net.json", inputs={"x": torch.ones(2, 3)})
    assert list(tmp_path.iterdir()) == []


def many_operations(self, x):
    image, order = x.view(-1, 2, 2, 6), x.argsort(-1, descending=True)
    values, indices = x.max(dim=1, keepdim=True)
    first, second = x.chunk(2, -1)
    results = [
        1 - x / 2, -x.abs() ** 1.5, 2**x, x % 3, x.div(0.7, rounding_mode="floor"), x @ x.mT,
        torch.add(x, values, alpha=2), torch.where(x > 0, x, -1.0), x.masked_fill(~(x < 1), -2.0),
        x[:, 1:, ::2], x[..., -1], x[:, None, 0], x[:, torch.tensor([2, 0])], x.gather(2, order),
        indices, first * second, torch.stack(x.unbind(1)), x.topk(2).values, x.clamp(min=0),
        x.sum(), x.mean((0, 2)), x.var(1, unbiased=False), x.norm(dim=-1), x.cumsum(1), x.tril(-1),
        torch.einsum("bij,bkj->bik", x, x), x.repeat(1, 2, 1), x.roll(1, 1), x.flip(2), x.double(),
        x.softmax(1), F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.3), F.logsigmoid(x),
        F.normalize(x), F.layer_norm(x, [6], self.fc.bias), F.pad(x, (1, 2), mode="reflect"),
        F.interpolate(image, scale_factor=2), F.interpolate(image, (3, 5), mode="bilinear"),
        F.max_pool2d(image, 2), F.avg_pool2d(image, 2, padding=1), F.adaptive_avg_pool2d(image, 1),
        F.conv2d(image, self.fc.weight.view(2, 2, 3, 3), padding=1), F.group_norm(image, 2),
        F.embedding(order, self.fc.weight), F.one_hot(order, 6), F.mse_loss(first, second),
        F.cross_entropy(x[:, 0], order[:, 0, 0], reduction="none"), x / len(x) ** 0.5,
        torch.arange(len(x)) * x[:, 0, 0], torch.full_like(x, 2), x.new_zeros(3), x.detach() * x,
    ]  # fmt: skip
    return torch.cat([result.flatten().to(x.dtype) for result in results])


def writes(self, x):
    before, copied = x * 2, x.transpose(1, 2).reshape(len(x), -1)
    y = x.clone()
    row = y[:, 0]
    y += 1
    y.view(len(x), -1)[:, 3] = 5
    y[:, torch.tensor([1, 3])] = before[:, :2]
    copied.mul_(3)
    with torch.no_grad():
        scale = y.abs().mean()
    return self.relu(y) * scale + y + row[:, None] + before + copied.view_as(y) + x


def calls(self, x):
    """One module with two shapes, a part of a Sequential, and a layer by another's name."""
    x = self.twice(x) + self.twice(x[:, :1]) + self.chain[0](x) + self.table["a b"](x)
    for layer in self.chain[1:]:
        x = layer(x)
    return self.chain(x) + self.again(x)


def recurrent(self, x):
    y, (h, _) = self.lstm(x)
    y = self.attention(y, x, x, need_weights=False)[0] + self.cell(h[0])[:, None]
    return self.encoder(y, src_key_padding_mask=(torch.arange(4) > 2).expand(len(x), 4))


def modes(self, x):
    if self.training:
        x = self.extra(x).tanh()
    return F.batch_norm(self.norm(x), self.mean, self.variance, training=self.training)


def shared():
    layer = nn.Linear(6, 6)
    return {
        "twice": Function(lambda self, x: x.view(len(x), x.shape[1], 2, 3).sum(2).repeat(1, 1, 2)),
        "chain": nn.Sequential(layer, nn.Tanh(), nn.Tanh(), nn.LayerNorm(6)),
        "table": nn.ModuleDict({"a b": nn.Linear(6, 6, bias=False)}),
        "again": layer,
    }


MODELS = {
    "operations": lambda: Function(many_operations),
    "writes": lambda: Function(writes, relu=nn.ReLU(inplace=True)),
    "calls": lambda: Function(calls, **shared()),
    "recurrent": lambda: Function(
        recurrent,
        lstm=nn.LSTM(6, 6, 2, batch_first=True),
        cell=nn.GRUCell(6, 6),
        attention=nn.MultiheadAttention(6, 2, batch_first=True),
        encoder=nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", batch_first=True),
    ),
    "modes": lambda: Function(
        modes,
        extra=nn.Linear(6, 6),
        norm=nn.BatchNorm1d(4),
        mean=nn.Buffer(torch.zeros(4)),
        variance=nn.Buffer(torch.ones(4)),
    ),
    "parametrized": lambda: Function(
        lambda self, x: self.normed(x),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees(name, tmp_path):
    path = check(MODELS[name](), {"x": torch.randn(3, 4, 6)}, tmp_path)
    assert attempt(MLOWER, "check", path, "--set", "batch=5").returncode == 0


def remembers(self, x):
    previous, self.last = self.last, x.detach().sum((0, 1))
    self.count = self.count + 1
    return (previous + self.table[0] * self.mask[1]) * self.count + 0 * x[0, 0]


def test_state_has_its_values_and_lasts(tmp_path):
    table = nn.Buffer(torch.randn(2, 6), persistent=False)
    members = {"last": torch.zeros(6), "mask": torch.ones(6, 6).tril(), "table": table}
    model, x = (
        Function(remembers, count=nn.Buffer(torch.zeros(())), **members),
        torch.randn(6, 1, 6),
    )
    module = described(model, tmp_path, inputs={"x": x[:2]})["modules"]["Function"]
    assert (sorted(module["state"]), list(module["buffers"])) == (sorted(members), ["count"])
    save_file({"x": x}, tmp_path / "x")
    run(MLOWER, "build", tmp_path / "net.json", "-o", tmp_path / "net")
    files = ["--weights", tmp_path / "net.safetensors", "--data", tmp_path / "x"]
    run(tmp_path / "net", "infer", *files, "--out", tmp_path / "y")
    expected = torch.cat([model(batch) for batch in x.split(2)])
    torch.testing.assert_close(load_file(tmp_path / "y")["output"], expected)


def test_devices_are_left_to_inference(tmp_path):
    def forward(self, x):
        return x.cuda() + torch.ones(6, device="cuda:1") + x.to("cuda", torch.float64).cpu()

    doc = described(Function(forward), tmp_path, inputs={"x": torch.ones(2, 6)})
    assert doc["modules"]["Function"]["forward"][-1] == (
        "return fc + torch.ones([6]) + fc.to(torch.float64)"
    )


@pytest.mark.filterwarnings("ignore:these layers are in a plain list")
def test_blocks_share_a_module_and_become_a_loop(tmp_path):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    blocks = [Function(lambda self, x: F.dropout(x, 0.5, self.training)) for _ in range(3)]
    doc = described(Function(forward, blocks=blocks), tmp_path, inputs={"x": torch.ones(2, 6)})
    block, root = doc["modules"].values()
    assert block["forward"] == ["return F.dropout(self.fc(x), 0.5, self.training)"]
    assert root["layers"]["blocks"] == [{"type": "Function", "repeat": 3}]
    assert root["forward"][1:3] == ["for each in self.blocks:", "    x = each(x)"]


@pytest.mark.parametrize(
    ("function", "rows", "shape"),
    [
        (lambda self, x: x.view(len(x), 2, 3), 1, ["batch", 6]),
        (lambda self, x: x.view(12), 2, [2, 6]),
        (lambda self, x: x if len(x) > 4 else -x, 2, [2, 6]),
        (lambda self, x: x if len(x) > 1 else -x, 1, [1, 6]),
    ],
    ids=["one_row", "fixed", "branch", "branch_on_one"],
)
def test_batch_is_a_const_unless_the_model_fixes_it(function, rows, shape, tmp_path):
    doc = described(Function(function), tmp_path, inputs={"x": torch.ones(rows, 6)})
    assert doc["inputs"]["x"]["shape"] == shape


def test_optimizers_and_frozen_parameters(tmp_path):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    model[0].requires_grad_(False)
    model[1].weight.requires_grad_(False)
    named = dict(model.named_parameters())
    groups = [
        {"params": [v for k, v in named.items() if k.endswith("weight")]},
        {"params": [v for k, v in named.items() if k.endswith("bias")], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.5, betas=(0.5, 0.6), foreach=True)
    training = {"loss": "output.sum()", "optimizers": [optimizer]}
    doc = described(model, tmp_path, inputs={"x": torch.ones(3, 2)}, **training)
    assert doc["optimizers"] == [{
        "type": "AdamW", "lr": 0.5, "betas": [0.5, 0.6], "foreach": True,
        "groups": [{"params": ["*.weight"]}, {"params": ["1.*", "*.bias"], "weight_decay": 0}],
    }]  # fmt: skip
    rows = json.loads(run(MLOWER, "explain", tmp_path / "net.json", "*.grad", "--json").stdout)
    trained = {row["name"].removesuffix(".grad") for row in rows["values"]}
    assert trained == {name for name, tensor in named.items() if tensor.requires_grad}


REFUSED = {
    "key": (lambda self, x: {0: x, 1: -x}[int(x.argmax() % 2)], "cannot be a key"),
    "number": (lambda self, x: x.sum(int(x.argmax() % 2)), "contents"),
    "operation": (lambda self, x: torch.special.airy_ai(x), "airy_ai"),
    "half": (lambda self, x: x.half().float(), "float16"),
    "exception": (lambda self, x: x.view(5), "tracing failed"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_their_line_and_change_nothing(name, tmp_path):
    function, words = REFUSED[name]
    model = Function(function, loose=[nn.ReLU()], tensor=torch.ones(1)).eval()
    before = [dict(vars(module)) for module in model.modules()]
    line = function.__code__.co_firstlineno
    with pytest.raises(ExportError, match=rf"test_export\.py:{line}: .*({words})"):
        export(model, tmp_path / "net.json", inputs={"x": torch.ones(2, 6)}, loss="output.sum()")
    assert list(tmp_path.iterdir()) == []
    assert [dict(vars(module)) for module in model.modules()] == before
    assert not model.fc._forward_hooks


def test_a_counter_in_python_is_refused(tmp_path):
    def counts(self, x):
        self.steps += 1
        return x * self.steps

    with pytest.raises(ExportError, match="forward changes `steps`"):
        export(Function(counts, steps=0), tmp_path / "net.json", inputs={"x": torch.ones(2, 6)})
