"""`mlower.load`, and the handle that it gives."""

import copy
import ctypes
import gc
import sys
import threading
from pathlib import Path

import mlower
import numpy as np
import pytest
import torch
from binaries import description, network, saved
from support import MODELS, run, write

# A line of two weights, of which each is in a group of its own, and an embedding that is tied.
LINE = description(
    {"x": {"shape": ["batch", 2]}, "ids": {"shape": ["batch"], "dtype": "uint8"}},
    [
        "self.calls = self.calls + 1",
        "return x * self.scale + self.shift, self.table[ids.long()], self.calls",
    ],
    {
        "parameters": {"scale": "torch.ones(2)", "shift": "torch.zeros(2)"},
        "buffers": {"table": "torch.arange(5) * 1j"},
        "state": {"calls": "torch.zeros([])"},
        "tie": {"gain": "scale"},
    },
    consts={"batch": 3},
    sizes={"batch": [3, 1]},
    outputs=["y", "found", "calls"],
    entries={"count": {"inputs": {"by": {"shape": []}}, "body": ["return self.calls + by"]}},
    loss="y.sum()",
    optimizers=[
        {"type": "SGD", "params": ["scale"], "lr": "0.5 / (step + 1)"},
        {"type": "SGD", "params": ["shift"], "lr": 0.25},
    ],
)
X, IDS = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([4, 0, 2], np.uint8)


@pytest.fixture(scope="module")
def line_path(tmp_path_factory):
    return write(LINE, tmp_path_factory.mktemp("line"))


@pytest.fixture
def line(line_path):
    with mlower.load(line_path, threads=2) as net:
        yield net


def failure(words, function, *args, **kwargs):
    with pytest.raises(mlower.Error) as caught:
        function(*args, **kwargs)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


def misaligned(array):
    return np.frombuffer(b"-" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def test_inputs_of_any_layout(line):
    tensor = torch.tensor(X)
    arrays = [X, X.tolist(), X.astype(">f4"), X.astype(np.int8), np.asfortranarray(X)]
    arrays += [X[::-1].copy()[::-1], misaligned(X)]
    tensors = [tensor, tensor.bfloat16(), tensor.T.contiguous().T, tensor.to_sparse()]
    tensors += [torch.nn.Parameter(tensor), (tensor * -1j).conj().imag, (-tensor)._neg_view()]
    for x in [*arrays, *tensors]:
        got = line(x, ids=[4.0, 0.0, 2.0])
        assert type(got["y"]) is (torch.Tensor if torch.is_tensor(x) else np.ndarray)
        assert (got["y"].tolist(), got["found"].tolist()) == (X.tolist(), [4j, 0j, 2j])


def test_a_dense_input_is_not_copied():
    port = mlower.ports.Port({"name": "x", "dtype": "float32", "shape": [3, 2]})
    fixed = np.frombuffer(X.tobytes(), np.float32)
    tensor = torch.tensor(X, requires_grad=True)
    assert port.dense(fixed)[1] == fixed.ctypes.data
    assert port.dense(tensor)[1] == port.dense(torch.nn.Parameter(tensor))[1] == tensor.data_ptr()


def test_sizes_follow_the_inputs_and_keep_their_own_state(line):
    counts = [line(X[:rows], IDS[:rows])["calls"].item() for rows in (3, 3, 1, 3)]
    line.reset()
    assert [*counts, line(X, IDS)["calls"].item()] == [1, 2, 1, 3, 1]
    assert line.run("count", by=10) == 11
    failure(["`x`", "[2, 2]", "[3, 2] or [1, 2]"], line, X[:2], IDS[:2])
    failure(["together", "`x` [3, 2]", "`ids` [1]"], line, X, IDS[:1])


def test_a_bad_call_is_named_and_changes_nothing(line):
    for words, inputs in [
        (["missing `ids`"], {"x": X}),
        (["`idz`", "`ids`"], {"x": X, "idz": IDS}),
        (["`ids`", "0.5", "row 1", "whole"], {"x": X, "ids": [0, 0.5, 1]}),
        (["`ids`", "256", "row 2", "range"], {"x": X, "ids": [0, 1, 256]}),
        (["`ids`", "nan"], {"x": X, "ids": [0, 1, np.nan]}),
        (["`x`", "complex64"], {"x": X * 1j, "ids": IDS}),
        (["`x`", "array"], {"x": [[1], [2, 3]], "ids": IDS}),
        (["`x`", "object"], {"x": None, "ids": IDS}),
        (["`x`", "meta"], {"x": torch.empty(3, 2, device="meta"), "ids": IDS}),
        (["not finite"], {"x": X + np.inf, "ids": IDS}),
    ]:
        failure(words, line.train_step, **inputs)
    failure(["index 7", "model.json:"], line, X, [0, 7, 1])
    failure(["3 inputs"], line, X, IDS, IDS)
    failure(["`x`", "by position and by name"], line, X, x=X)
    failure(["no entry `decode`", "`count`"], line.run, "decode")
    assert line.train_step(X, IDS) == X.sum()


def test_a_rate_replaces_its_groups_schedule_and_is_in_checkpoints(line, line_path, tmp_path):
    line.train_step(X, IDS)
    line.set_lr(1, 2)
    line.train_step(X, IDS)
    line.set_lr(0, 0)
    line.save_checkpoint(tmp_path / "c")
    resumed = mlower.load(line_path)
    resumed.load_checkpoint(tmp_path / "c")
    resumed.train_step(X, IDS)
    state = resumed.state_dict()
    assert state["scale"].tolist() == (1 - 0.75 * X.sum(0)).tolist()
    assert state["shift"].tolist() == [-3 * (0.25 + 2 + 2)] * 2
    failure(["no group 2"], line.set_lr, 2, 0.1)
    failure(["`group`"], line.set_lr, 2**32, 0.1)
    failure(["0 or more"], line.set_lr, 0, -1)


def test_a_state_dict_loads_whole_or_not_at_all(line):
    state = line.state_dict()
    assert sorted(state) == ["gain", "scale", "shift", "table"]
    state |= {"shift": [1, 2]}
    failure(["lacks `table`", "`tabel`"], line.load_state_dict, {"tabel": 0, "gain": 0, "shift": 0})
    failure(["`table`", "[4]", "[5]"], line.load_state_dict, state | {"table": np.zeros(4)})
    failure(["`scale` and `gain` differ"], line.load_state_dict, state | {"gain": [2, 2]})
    assert line(X, IDS)["y"].tolist() == X.tolist()
    del state["scale"]
    line.load_state_dict(state | {"gain": torch.tensor([2, 3])})
    assert line(X, IDS)["y"].tolist() == (X * [2, 3] + [1, 2]).tolist()


def test_weights_come_from_beside_the_description(tmp_path):
    module = {"parameters": {"w": "torch.empty(2)"}}
    path = write(description({"x": {"shape": [2]}}, ["return x * self.w"], module), tmp_path)
    failure(["needs weights", "model.safetensors"], mlower.load, path)
    saved({"w": torch.tensor([2.0, 3.0])}, tmp_path, "model")
    net = mlower.load(path)
    assert net([1, 1]).tolist() == [2, 3]
    failure(["cannot train"], net.train_step, [1, 1])
    other = saved({"w": torch.zeros(2)}, tmp_path, "other")
    assert mlower.load(path, other)([1, 1]).tolist() == [0, 0]
    failure(["absent"], mlower.load, path, tmp_path / "absent")
    failure(["null character"], net.save_weights, f"{other}\0.new")


def test_threads_take_turns(line):
    wrong = []

    def work(rows):
        x, ids = X[:rows] + rows, IDS[:rows]
        wrong.append(sum(line(x, ids)["y"].tolist() != x.tolist() for _ in range(300)))

    workers = [threading.Thread(target=work, args=(rows,)) for rows in (1, 3, 1, 3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert wrong == [0] * 4
    assert line(X, IDS)["calls"] == 601
    assert not any(f._flags_ & ctypes._FUNCFLAG_PYTHONAPI for f in line._library.functions.values())


def test_a_handle_gives_back_what_it_took(tmp_path):
    def is_mapped():
        return "given_back-" in Path("/proc/self/maps").read_text()

    path = write(network(), tmp_path, "given_back")
    net = mlower.load(path, threads=3)
    weights = net.state_dict()
    failure(["cannot be copied"], copy.copy, net)
    assert is_mapped()
    net.close()
    net.close()
    failure(["closed"], net.reset)
    assert not is_mapped() and weights["norm.weight"].tolist() == [1] * 8
    gc.disable()
    try:
        mlower.load(path, threads=3)
        assert not is_mapped()
    finally:
        gc.enable()


def test_the_compilers_messages(line_path, tmp_path, monkeypatch):
    broken = write(LINE | {"loss": "F.mse_los(y, x)"}, tmp_path)
    failure(["model.json:", "error[unknown-name]", "mse_loss"], mlower.load, broken)
    failure(["--precision"], mlower.load, line_path, precison="bf16")
    failure(["`seed`"], mlower.load, line_path, seed=-1)
    with pytest.warns(UserWarning, match=r"warning\[no-gradient\]"):
        mlower.load(write(LINE | {"loss": "self.scale.sum()", "sizes": {}}, tmp_path))
    (older := tmp_path / "older").write_text("#!/bin/sh\necho mlower 0.0.1\n")
    older.chmod(0o755)
    monkeypatch.setenv("MLOWER", str(older))
    failure(["0.0.1", mlower.__version__], mlower.load, line_path)
    monkeypatch.setenv("MLOWER", str(tmp_path / "absent"))
    failure(["cannot run", "absent"], mlower.load, line_path)


def test_it_needs_numpy_alone_and_builds_once(tmp_path, monkeypatch):
    program = f"""
import os, sys
sys.modules["torch"] = sys.modules["safetensors"] = None
sys.path.insert(0, {str(Path(mlower.__file__).parents[1])!r})
import mlower, numpy
mlower.load({str(MODELS / "digits.json")!r}, set={{"batch": 4}})
os.environ["PATH"] = ""  # no linker
net = mlower.load({str(MODELS / "digits.json")!r}, set={{"batch": 4}}, seed=1, threads=1)
for _ in range(60):
    net.train_step(image=numpy.eye(4, 64) * 16, label=range(4))
print(net(numpy.eye(4, 64) * 16).argmax(1))
"""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert run(sys.executable, "-c", program).stdout == "[0 1 2 3]\n"
