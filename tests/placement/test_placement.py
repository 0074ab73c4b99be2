"""Where values land, read from `mlower explain`."""

import json
import re

import pytest
from mistakes import between, model, second_on
from reference import load
from support import DEVICE, MLOWER, MODELS, Case, attempt, run, write


def explain(doc, folder, *flags):
    """Each name's devices, and the copies."""
    done = run(MLOWER, "explain", write(doc, folder), "--json", "--device", "cuda", *flags)
    report, devices = json.loads(done.stdout), {}
    for value in report["values"]:
        assert re.fullmatch(r"cpu|cuda:\d+", value["device"]) and value["reason"], value
        devices.setdefault(value["name"], set()).add(value["device"])
    return devices, sorted((t["from"], t["to"], t["bytes"]) for t in report["transfers"])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("step_heads", ["forward.pred", "heads.11.weight", "heads.11.weight.grad", "y"]),
        ("complex_attention", ["blocks.1.forward.joined", "blocks.0.attend.3.qkv.2.im.weight"]),
        ("prompt_tuning", ["encoders.2.table.weight", "encoders.2.table.weight.step", "forward.x"]),
        ("gcn", ["first.forward.projected", "adjacency"]),
        ("word_lm", ["h", "word.weight.exp_avg", "word.weight.step"]),
        ("gpt", ["forward.positions"]),
    ],
)
def test_all_follows_the_home_device(name, values, tmp_path):
    devices, transfers = explain(load(MODELS / f"{name}.json"), tmp_path)
    assert {k: devices[k] for k in values} == {k: {"cuda:0"} for k in values}
    assert transfers == []


def test_masks_of_the_inputs_are_also_made_on_the_host(tmp_path):
    """So no size or condition has to wait for the GPU."""
    devices, _ = explain(load(MODELS / "prompt_tuning.json"), tmp_path)
    assert devices["forward.mine"] == devices["ids"] == {"cpu", "cuda:0"}


def test_host_table(tmp_path):
    devices, transfers = explain(load(MODELS / "offload.json"), tmp_path)
    for name in ("table.weight", "table.weight.grad", "table.weight.exp_avg", "forward.pooled"):
        assert devices[name] == {"cpu"}, name
    assert devices["forward.decay"] == devices["ids"] == {"cpu", "cuda:0"}
    assert devices["clicked"] == devices["score.weight"] == {"cuda:0"}
    assert transfers == [("cpu", "cuda:0", 640), ("cuda:0", "cpu", 640)]


def test_a_later_use_decides(tmp_path):
    lines = ["ramp = torch.arange(3).float()", "bias = torch.cat([ramp, torch.zeros(3)])"]
    doc = between(*lines, "h = h.to('cuda:1') + bias", layers=second_on("cuda:1"))
    devices, _ = explain(doc, tmp_path)
    assert devices["forward.ramp"] == devices["forward.bias"] == devices["y"] == {"cuda:1"}
    assert devices["x"] == {"cuda:0"}


def test_foreach_counts_steps_on_the_host(tmp_path):
    devices, _ = explain(model(optimizers=[{"type": "Adam", "foreach": True}]), tmp_path)
    assert (devices["first.bias.step"], devices["first.bias.exp_avg"]) == ({"cpu"}, {"cuda:0"})


@pytest.mark.numeric
def test_inserted_copies_cross_where_the_data_is_smallest(tmp_path):
    lines = [
        "h = h.repeat(1, 50)",
        "h = h.tanh().mean(1, keepdim=True)",
        "h = h.exp() * torch.ones(6)",
    ]
    doc = between(*lines, layers=second_on("cpu"))
    _, transfers = explain(doc, tmp_path, "--transfers", "insert")
    assert transfers == [("cpu", "cuda:0", 32), ("cuda:0", "cpu", 32)]
    case = Case(doc, tmp_path, flags=["--transfers", "insert"])
    case.check_gradients()


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")
@pytest.mark.numeric
def test_random_value_is_the_same_on_both_devices(tmp_path):
    lines = ["noise = torch.rand(8, 6)", "h = (h.cpu() + noise).cuda() - noise"]
    case = Case(between(*lines), tmp_path)
    case.check_outputs()


def test_a_head_on_the_host_keeps_its_loss_there(tmp_path):
    devices, transfers = explain(between("h = h.cpu()", layers=second_on("cpu")), tmp_path)
    assert devices["y"] == devices["second.weight.step"] == {"cpu"}
    assert transfers == [("cpu", "cuda:0", 192), ("cuda:0", "cpu", 192)]


def test_a_named_view_goes_where_it_is_used(tmp_path):
    lines = ["ramp = torch.arange(6)", "row = ramp[None]", "h = h.to('cuda:1') + row"]
    devices, _ = explain(between(*lines, layers=second_on("cuda:1")), tmp_path)
    assert devices["forward.ramp"] == devices["forward.row"] == {"cuda:1"}


def test_an_unused_input_is_at_home(tmp_path):
    devices, _ = explain(model(targets={"y": {"shape": [8]}}, loss="out.sum()"), tmp_path)
    assert devices["y"] == {"cuda:0"}


def test_one_name():
    rows = run(MLOWER, "explain", MODELS / "offload.json", "decay", "--device", "cuda").stdout
    assert [row.split()[:3:2] for row in rows.splitlines()[1:]] == [
        ["forward.decay", "cuda:0"],
        ["forward.decay", "cpu"],
    ]
    done = attempt(MLOWER, "explain", MODELS / "offload.json", "table.wieght")
    assert done.returncode == 1 and "did you mean `table.weight`" in done.stderr


def test_the_picture_marks_devices_and_copies():
    flags = ["--device", "cuda", "--after", "devices", "--format", "dot"]
    picture = run(MLOWER, "dump", MODELS / "offload.json", *flags).stdout
    colours = set(re.findall(r'\\n(cpu|cuda:0)\\n.*fillcolor="(.*?)"', picture))
    assert len(colours) == len({colour for _, colour in colours}) == 2
    assert re.search(r"cpu to cuda:0, 640 bytes.*color=red", picture)


@pytest.mark.numeric
@pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")
def test_a_host_scalar_and_the_norm_cross_in_both_directions(tmp_path):
    doc = between("h = h * h.cpu().mean()", "h = h.cpu()", layers=second_on("cpu"))
    doc |= {"clip_grad_norm": 0.1, "optimizers": [{"type": "AdamW", "foreach": True}]}
    Case(doc, tmp_path).check_training()
