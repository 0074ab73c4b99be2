"""Random operations and initial values have PyTorch's distributions."""

import pytest
import torch
from reference import Reference
from safetensors.torch import load_file
from support import Case, run

pytestmark = pytest.mark.numeric

DRAWS = [
    "torch.rand(n)",
    "torch.randn(n)",
    "torch.randn(n, dtype=torch.float64)",
    "torch.randn(n, dtype=torch.complex64).abs()",
    "torch.randint(-3, 9, (n,))",
    "torch.randperm(n) - torch.arange(n)",
    "torch.rand_like(x) - torch.rand_like(x)",
    "torch.randn_like(x) * torch.randn_like(x)",
    "torch.randint_like(x, 5)",
    "torch.normal(x + 2, 3)",
    "torch.bernoulli(x + 0.2)",
    "x.clone().bernoulli_(0.7)",
    "x.clone().uniform_(-2, 5)",
    "x.clone().normal_(1, 0.5)",
    "x.clone().log_normal_()",
    "x.clone().exponential_(3)",
    "x.clone().random_(2, 6)",
    "torch.multinomial(weights, n, replacement=True)",
    "weights.expand(n, -1).multinomial(1)",
    "weights.expand(n, -1).multinomial(2)[:, 1]",
    "F.gumbel_softmax(weights.expand(n, -1), tau=2)[:, 0]",
    "F.gumbel_softmax(weights.expand(n, -1), hard=True).argmax(1)",
    "F.dropout(x + 1, 0.3)",
    "F.dropout(x + 1, 1)",
    "F.dropout2d(torch.ones(n // 4, 4, 2, 2), 0.4).sum((2, 3))",
    "F.dropout1d(torch.ones(n, 3), 0.4).sum(1)",
    "F.alpha_dropout(torch.randn(n), 0.3, True)",
    "torch.distributions.Normal(x, 2).rsample()",
    "torch.distributions.Categorical(logits=weights).sample((n,))",
    "torch.distributions.Bernoulli(x + 0.3).sample()",
    "nn.init.trunc_normal_(x.clone(), 1, 2, -1, 2)",
    "nn.init.xavier_uniform_(torch.empty(50, 40, 5), 2)",
    "nn.init.xavier_normal_(torch.empty(50, 200))",
    "nn.init.kaiming_uniform_(torch.empty(50, 200), a=math.sqrt(5))",
    "nn.init.kaiming_normal_(torch.empty(50, 40, 5), mode='fan_out', nonlinearity='relu')",
    "nn.init.orthogonal_(torch.empty(50, 200), 2)",
    "nn.init.orthogonal_(torch.empty(40, 40)).square().sum(0).round(decimals=3)",
    "F.rrelu(x - 1, training=True)",
]
LAYERS = [
    {"type": "Linear", "in_features": 30, "out_features": 400},
    {"type": "Embedding", "num_embeddings": 4, "embedding_dim": 900, "padding_idx": -1},
    {"type": "Conv2d", "in_channels": 8, "out_channels": 300, "kernel_size": 3, "groups": 2},
    {"type": "ConvTranspose2d", "in_channels": 8, "out_channels": 300, "kernel_size": 2},
    {"type": "LSTM", "input_size": 9, "hidden_size": 80},
    {"type": "GRUCell", "input_size": 9, "hidden_size": 100},
    {"type": "MultiheadAttention", "embed_dim": 300, "num_heads": 2, "add_bias_kv": True},
    {"type": "MultiheadAttention", "embed_dim": 100, "num_heads": 2, "kdim": 20},
    {"type": "BatchNorm1d", "num_features": 3},
    {"type": "PReLU"},
]


def assert_same_distribution(name, got, expected):
    """The two-sample Kolmogorov-Smirnov test, at a level of about one in a million."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
    samples = [
        x.flatten().double().float().round(decimals=5).sort().values for x in (got, expected)
    ]
    counts = [torch.searchsorted(x, torch.cat(samples), right=True) for x in samples]
    distance = (counts[0] - counts[1]).abs().max() / got.numel()
    assert distance <= min(3.8 / got.numel() ** 0.5, 0.5), name


def describe(module, **document):
    return {
        "mlower": 1,
        "modules": {"M": {"inputs": ["x"], **module}},
        "model": {"type": "M"},
        **document,
    }


def test_draws(tmp_path):
    forward = ["x, weights = x * 0, torch.tensor([3.0, 0, 1, 4])", f"return {', '.join(DRAWS)}"]
    names = [f"draw{i}" for i in range(len(DRAWS))]
    inputs = {"x": {"shape": ["n"]}}
    doc = describe({"forward": forward}, consts={"n": 10000}, inputs=inputs, outputs=names)
    case = Case(doc, tmp_path, batches=1)
    run(case.binary, "infer", "--data", case.data_file, "--out", tmp_path / "out")
    got, expected = load_file(tmp_path / "out"), Reference(doc).forward(case.data)
    for name, draw in zip(names, DRAWS, strict=True):
        assert_same_distribution(draw, got[name], expected[name])


def test_initial_values(tmp_path):
    module = {"layers": {"all": LAYERS}, "forward": ["return self.all[0](x)"]}
    training = {"loss": "output.sum()", "optimizers": [{"type": "SGD", "lr": 1}]}
    case = Case(describe(module, inputs={"x": {"shape": [1, 30]}}, **training), tmp_path)
    run(case.binary, "train", "--data", case.data_file, "--steps", 0, "--save", tmp_path / "first")
    got = load_file(tmp_path / "first")
    assert sorted(got) == sorted(case.start)
    for name, expected in case.start.items():
        assert_same_distribution(name, got[name], expected)
