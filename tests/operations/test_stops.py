"""Contents for which PyTorch raises stop the run, with their cause and their line."""

import pytest
import torch
import torch.nn.functional as F
from binaries import assert_equal, description, loaded, refused, saved
from support import MLOWER, build, run, write

pytestmark = pytest.mark.numeric

SOUND, NAN, INF = [[2.0, 1], [1, 2]], float("nan"), float("inf")
# name: (statements of `x`, parted by `; `, a good `x`, a bad one, words of the message)
CASES = {
    "assert": ("assert (x < 9).all(), 'too large'; x", [1.0, 2], [1.0, 9], "fails: too large"),
    "logic": ("assert x[0] and (len(x) > 5 or not x[1] > 2); x", [1, 2], [1, 3], "assertion fails"),
    "assert_async": ("torch._assert_async(x.sum(), 'no mass'); x", [1.0, 2], [1.0, -1], "no mass"),
    "check_all": ("torch._check_tensor_all(x > 0); x", [1] * 9999, [1] * 9998 + [0], "assertion"),
    "floor_divide": ("7 // x", [2, -3], [2, 0], "`//` divides an integer by zero"),
    "div": ("torch.div(x, x, rounding_mode='trunc')", [2, 3], [0, 3], "by zero"),
    "remainder": ("x.sum() % x", [2, 3], [0, 3], "by zero"),
    "fmod": ("x.fmod(x[0])", [2, 3], [0, 3], "by zero"),
    "inv": ("torch.linalg.inv(x)", SOUND, [[49.0, 1], [49, 1]], "singular"),
    "solve": ("torch.linalg.solve(x, x[0])", SOUND, [[1.0, 2], [2, 4]], "singular"),
    "cholesky": ("torch.linalg.cholesky(x)", SOUND, [[1.0, 1], [1, 1]], "not positive-definite"),
    "bce_input": ("F.binary_cross_entropy(*x)", [0.7, 1], [1.5, 1], "input"),
    "bce_target": ("F.binary_cross_entropy(*x)", [0.7, 1], [0.7, 255], "target"),
    "variance": ("F.gaussian_nll_loss(x, x * 2, x)", [0.5, 1], [0.5, -1], "negative variance"),
    "loc": ("D.Normal(x, 1).mean", [1.0], [NAN], "`loc`"),
    "scale": ("D.Normal(0, x).entropy()", [1.0], [0.0], "`scale`"),
    "real": ("D.Normal(0, 1).log_prob(x)", [1.0], [NAN], "support"),
    "probs": ("D.Categorical(x).entropy()", [2.0, 0], [2.0, -1], "`probs`"),
    "logits": ("D.Categorical(logits=x).probs", [0, -INF], [-INF, -INF], "`logits`"),
    "classes": ("D.Categorical(torch.ones(3)).log_prob(x)", [2.0], [1.5], "support"),
    "chance": ("D.Bernoulli(x).entropy()", [0.3], [1.1], "`probs`"),
    "boolean": ("D.Bernoulli(0.3).log_prob(x)", [1.0], [0.5], "support"),
    "bernoulli": ("x.bernoulli()", [1.0, 0], [1.7, 0], "probability"),
    "normal": ("torch.normal(x, x)", [0.0], [-1.0], "`std`"),
    "no_weight": ("x.multinomial(1)", [0.0, 1], [0.0, 0], "all zero"),
    "bad_weight": ("x.multinomial(2, True)", [0.0, 1], [-1.0, 2], "negative"),
    "output_size": ("x.repeat_interleave(x, output_size=4)", [3, 1], [2, 1], "`output_size`"),
    "repeats": ("x.repeat_interleave(x, output_size=4)", [3, 1], [5, -1], "negative"),
    "first_offset": ("F.embedding_bag(x, torch.eye(9), x)", [0, 1], [1, 1], "start at 0"),
    "last_offset": ("F.embedding_bag(x, torch.eye(9), x)", [0, 2], [0, 3], "past the end"),
    "quantile": ("x.quantile(x[0])", [0.5, 2], [-0.1, 2], "`q`"),
    "source": ("x.masked_scatter(x > 0, x[:1] * 2)", [1.0, 0], [1.0, 1], "source"),
    "fill": ("x.int().masked_fill(x > 0, x[0])", [5.0], [1e20], "cannot hold"),
    "istft": ("torch.istft(torch.ones(2, 3) * 1j, 2, 2, window=x)", [1.0, 2], [1.0, 0], "uncovered"),
}  # fmt: skip


def statements(name):
    *first, last = CASES[name][0].split("; ")
    return [f"x = {name}_x", *first, f"{name}_result = {last}"]


def eagerly(name, x):
    scope = {"torch": torch, "F": F, "D": torch.distributions, f"{name}_x": x}
    exec("\n".join(statements(name)), scope)
    return scope[f"{name}_result"]


def inputs(**bad):
    return {f"{name}_x": torch.tensor(bad.get(name, case[1])) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    """One model of all the cases, each with an input of its own."""
    ports = {k: {"shape": [*v.shape], "dtype": str(v.dtype)[6:]} for k, v in inputs().items()}
    results = [f"{name}_result" for name in CASES]
    forward = ["D = torch.distributions", *(line for name in CASES for line in statements(name))]
    doc = description(ports, [*forward, f"return {', '.join(results)}"], outputs=results)
    return build(doc, tmp_path_factory.mktemp("stops"))


def test_good_contents_pass(binary, tmp_path):
    run(binary, "infer", "--data", saved(inputs(), tmp_path), "--out", tmp_path / "out")
    expected = {
        f"{name}_result": torch.atleast_1d(eagerly(name, inputs()[f"{name}_x"])) for name in CASES
    }
    assert_equal(loaded(tmp_path / "out"), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_bad_contents_stop(binary, name, tmp_path):
    source, _, bad, words = CASES[name]
    with pytest.raises((AssertionError, IndexError, RuntimeError, ValueError)):
        eagerly(name, torch.tensor(bad))
    files = ["--data", saved(inputs(**{name: bad}), tmp_path), "--out", tmp_path / "out"]
    said = refused(["model.json:"], binary, "infer", *files).stderr
    assert words in said.splitlines()[0]
    assert any(statement in said for statement in source.split("; ")[:1] + source.split("; ")[-1:])
    assert not (tmp_path / "out").exists()


def test_an_assertion_stops_training_before_its_step(tmp_path):
    forward = ["assert x.max() < 9, 'too large'", "return self.w * x"]
    doc = description(
        {"x": {"shape": [1]}},
        forward,
        {"parameters": {"w": "torch.ones(1)"}},
        loss="output.sum()",
        optimizers=[{"type": "SGD", "lr": 1}],
    )
    files = ["--data", saved({"x": torch.tensor([1.0, 9])}, tmp_path), "--save", tmp_path / "w"]
    refused(["step 2: an assertion fails: too large"], build(doc, tmp_path), "train", *files)
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize("use", ["{} % 1000", "{}"])
def test_an_int_that_would_lose_digits_stops(use, tmp_path):
    forward = ["return x + " + use.format("(x.item() * 2654435761 + 1)")]
    binary = build(description({"x": {"shape": [1], "dtype": "int64"}}, forward), tmp_path)
    infer = [binary, "infer", "--out", tmp_path / "out", "--data"]
    run(*infer, saved({"x": torch.tensor([999])}, tmp_path))
    assert loaded(tmp_path / "out")["output"] == 999 + eval(use.format(999 * 2654435761 + 1))
    refused(["below 2 ** 53"], *infer, saved({"x": torch.tensor([2**30])}, tmp_path))


def test_an_assertion_takes_one_element(tmp_path):
    doc = description({"x": {"shape": [2]}}, ["assert x > 0", "return x"])
    refused(["error[shape-mismatch]", "`.all()`"], MLOWER, "check", write(doc, tmp_path))


def test_an_argument_of_a_layer_is_checked_where_it_is_used(tmp_path):
    module = {"buffers": {"b": "torch.ones(2, 2).inverse()"}}
    binary = build(description({"x": {"shape": [2]}}, ["return self.b @ x"], module), tmp_path)
    files = ["--data", saved({"x": torch.ones(2)}, tmp_path), "--out", tmp_path / "out"]
    refused(["singular"], binary, "infer", *files)
