"""A handle whose sizes have ranges, and whose outputs' shapes follow them or the data."""

import mlower
import numpy as np
import pytest
import torch
from binaries import description
from support import write

SIZED = description(
    {"x": {"shape": ["batch", "length"]}, "edges": {"shape": ["2 * length + 1"]}},
    [
        "y = x * self.scale + edges[:length]",
        "return y, x[x > 0], torch.arange(count)",
    ],
    {"parameters": {"scale": "torch.ones([])"}},
    consts={"batch": 2, "length": 4, "count": 3},
    sizes={"batch": {"max": 3}, "length": {"min": 2, "max": 9}, "count": {"max": 5}},
    outputs=["y", "kept", "counted"],
    entries={
        "cut": {"inputs": {"z": {"shape": ["batch * length"]}}, "body": ["return z[:batch]"]},
        "squeeze": {"inputs": {"z": {"shape": ["batch", 2]}}, "body": ["return z.squeeze()"]},
    },
    loss="y.mean()",
    optimizers=[{"type": "SGD", "lr": 0.5}],
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(SIZED, tmp_path_factory.mktemp("sized"))


@pytest.fixture
def net(path):
    with mlower.load(path, threads=1) as handle:
        yield handle


def inputs(batch, length):
    return torch.randn(batch, length), torch.randn(2 * length + 1)


@pytest.mark.numeric
def test_outputs_have_their_real_shapes(net):
    for batch, length in [(2, 4), (2, 4), (1, 9), (3, 2), (2, 4)]:
        x, edges = inputs(batch, length)
        y = x + edges[:length]
        expected = {"y": y, "kept": x[x > 0], "counted": torch.arange(3)}
        torch.testing.assert_close(net(x, edges), expected, check_dtype=False)
        torch.testing.assert_close(net.run("squeeze", z=x[:, :2]), x[:, :2].squeeze())
    nothing = net(-np.ones((2, 4)), np.zeros(9))["kept"]
    assert isinstance(nothing, np.ndarray) and nothing.shape == (0,)


@pytest.mark.numeric
def test_steps_at_several_sizes(net):
    scale = 1.0
    for shape in [(3, 9), (1, 2), (2, 4)]:
        x, edges = inputs(*shape)
        loss = (x * scale + edges[: shape[1]]).mean().item()
        assert net.train_step(x, edges) == pytest.approx(loss, abs=1e-5)
        scale -= 0.5 * x.mean().item()
        net(*inputs(2, 3))
    assert net.state_dict()["scale"] == pytest.approx(scale, abs=1e-5)


@pytest.mark.numeric
def test_sizes_that_no_shape_gives(net):
    given = inputs(2, 4)
    net(*given)
    net.set_size("count", 5)
    assert net(*given)["counted"].tolist() == [0, 1, 2, 3, 4]
    assert net.run("cut", z=np.arange(8)).tolist() == [0, 1]
    assert net.run("cut", z=np.arange(27)).tolist() == [0, 1, 2]
    with pytest.raises(mlower.Error, match="whether the size `batch` is 1 or 2"):
        net.run("cut", z=np.arange(6))
    assert net(*given)["y"].shape == (2, 4)


@pytest.mark.numeric
def test_the_handle_outlives_a_wrong_size(net):
    good = inputs(2, 4)
    mistakes = {
        r"\[21\]: the size `length` is 10, outside its range of 2 to 9": (1.0, torch.ones(21)),
        "`batch` is 4, outside its range of 1 to 3": inputs(4, 4),
        r"shape \[9\], but must have \[11\]\n.*length=5": (inputs(2, 5)[0], good[1]),
        r"`x` has shape \[4\], but must have": (good[0][0], good[1]),
    }
    for message, (x, edges) in mistakes.items():
        with pytest.raises(mlower.Error, match=message):
            net(x=x, edges=edges)
        assert net(*good)["y"].shape == (2, 4)
    with pytest.raises(mlower.Error, match="`count` is 6, outside"):
        net.set_size("count", 6)
