"""Contents for which PyTorch raises stop the run, with their cause and their line."""

import pytest
import torch
import torch.nn.functional as F
from binaries import assert_equal, description, loaded, refused, saved
from support import MLOWER, build, run, write

pytestmark = pytest.mark.numeric

# name: (statements of `x`, parted by `; `, a good `x`, a bad one, words of the message)
CASES = {
    "assert": ("assert (x < 9).all(), 'too large'; x", [1.0, 2], [1.0, 9], "fails: too large"),
    "logic": ("assert x[0] and (len(x) > 5 or not x[1] > 2); x", [1, 2], [1, 3], "assertion fails"),
    "assert_async": ("torch._assert_async(x.sum(), 'no mass'); x", [1.0, 2], [1.0, -1], "no mass"),
    "check_all": ("torch._check_tensor_all(x > 0); x", [1] * 9999, [1] * 9998 + [0], "assertion"),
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


def test_an_assertion_takes_one_element(tmp_path):
    doc = description({"x": {"shape": [2]}}, ["assert x > 0", "return x"])
    refused(["error[shape-mismatch]", "`.all()`"], MLOWER, "check", write(doc, tmp_path))
