"""Runs of training: logs, validation, resuming, signals, failing disks, and the command line."""

import json
import os
import pty
import random
import signal
import time

import pytest
import torch
from binaries import (
    SANITIZED,
    Trainer,
    assert_equal,
    description,
    lines,
    loaded,
    network,
    refused,
    saved,
    wait_for_a_line,
)
from reference import Reference
from support import MLOWER, ROOT, attempt, build, run

# MLOWER_KILLS=200 is the long form of the test.
KILLS = int(os.environ.get("MLOWER_KILLS", "25"))
CURVE = [5, 6, 4, 4, 5, 6, 3, 2, 3, 3]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return Trainer(network(), tmp_path_factory.mktemp("net"))


@pytest.fixture(scope="module")
def meter(tmp_path_factory):
    """Each step lowers w by the learning rate times the batch's x; its loss is w * x."""
    doc = description(
        {"x": {"shape": [1], "dtype": "float64"}, "root": {"shape": [1]}},
        ["return self.w * x + (self.v * root).sqrt() * 0"],
        {"parameters": {"w": "torch.zeros(1, dtype=torch.float64)", "v": "torch.ones(1)"}},
        loss="output.sum()",
        optimizers=[{"type": "SGD", "lr": "1 + step + 100 * epoch + 10000 * total_steps"}],
    )
    return build(doc, tmp_path_factory.mktemp("meter"))


def meter_data(folder, x, root=(1.0,)):
    return ["--data", saved({"x": torch.tensor(x), "root": torch.tensor(root)}, folder)]


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("count", "epochs"), [(1, [0, 0, 0, 1, 1, 1]), (2, [0, 0, 1]), (4, [0, 1])]
)
def test_schedules_and_accumulation(meter, count, epochs, tmp_path):
    x, w, expected = [1.0, 2.0, 4.0], 0.0, []
    flags = ["--epochs", 2, "--accumulate", count, "--lr-scale", 0.5, "--log", tmp_path / "log"]
    run(meter, "train", *meter_data(tmp_path, x), *flags, "--save", tmp_path / "w")
    for step, epoch in enumerate(epochs):
        mean = sum(x[(step * count + i) % 3] for i in range(count)) / count
        rate = 0.5 * (1 + step + 100 * epoch + 10000 * len(epochs))
        expected.append({"step": step + 1, "loss": w * mean, "lr": [rate], "epoch": epoch + 1})
        w -= rate * mean
    assert lines(tmp_path / "log") == expected
    assert loaded(tmp_path / "w")["w"].item() == w


@pytest.mark.numeric
def test_a_gradient_of_nan_spares_the_checkpoint(meter, tmp_path):
    data = meter_data(tmp_path, [1.0], root=[1.0, 1.0, 0.0, 1.0])
    flags = ["--checkpoint", tmp_path / "c", "--every", 1]
    refused(["step 3", "`v` has become NaN"], meter, "train", *data, *flags)
    assert loaded(tmp_path / "c")["mlower.step"] == 2


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("token", -7, ["index -7", "[0, 10)", "self.embed(token)", "`token` has -7 in row 13"]),
        ("x", torch.inf, ["not finite", "F.mse_loss(output, y)", "`x` has inf in row 13"]),
    ],
)
def test_a_bad_row_stops_the_run_at_its_step(net, name, value, words, tmp_path):
    spoiled = net.data[name].index_fill(0, torch.tensor(13), value)
    data, log = ["--data", saved(net.data | {name: spoiled}, tmp_path)], tmp_path / "log"
    files = ["--checkpoint", tmp_path / "c", "--every", 2, "--log", log, "--save", tmp_path / "w"]
    refused(["step 4:", *words], net.binary, "train", *data, *files, "--steps", 50)
    assert [line["step"] for line in lines(log)] == [1, 2, 3]
    assert not (tmp_path / "w").exists()
    resumed = net.weights(tmp_path, "--resume", tmp_path / "c", "--steps", 6)
    assert resumed == net.weights(tmp_path, "--steps", 6)
    refused(["step 4:", *words], net.binary, "train", *data, "--steps", 50)
    refused(["step 2:", *words], net.binary, "train", *data, "--accumulate", 2)
    refused(["row 13"], net.binary, "train", *data, "--shuffle")
    refused(["batch 4:", *words], net.binary, "eval", *data, "--weights", tmp_path / "weights")


@pytest.mark.numeric
def test_validation_changes_nothing_and_keeps_the_best(net, tmp_path):
    other = saved(net.data | {"y": -net.data["y"]}, tmp_path)
    log, best = tmp_path / "log", tmp_path / "best"
    flags = ["--steps", 17, "--validate", other, "--save-best", best, "--log", log]
    assert net.weights(tmp_path, *flags) == net.weights(tmp_path, "--steps", 17)
    reports = {line["step"]: line["validation"] for line in lines(log) if "validation" in line}
    assert list(reports) == [5, 10, 15, 17]
    step = min(reports, key=lambda step: reports[step]["loss"])
    assert step < 17
    assert best.read_bytes() == net.weights(tmp_path, "--steps", step)
    alone = run(net.binary, "eval", "--data", other, "--weights", best, "--json")
    assert json.loads(alone.stdout) == reports[step]

    kept, checkpoint = best.read_bytes(), tmp_path / "c"
    run(*net.train, *flags, "--steps", 15, "--checkpoint", checkpoint)
    run(*net.train, *flags, "--resume", checkpoint)
    assert best.read_bytes() == kept


@pytest.mark.numeric
def test_a_checkpoint_carries_the_settings_and_the_log(net, tmp_path):
    settings = ["--seed", 5, "--shuffle", "--accumulate", 2, "--lr-scale", 0.5]
    log, whole_log, checkpoint = tmp_path / "log", tmp_path / "whole", tmp_path / "c"
    whole = net.weights(tmp_path, *settings, "--epochs", 4, "--log", whole_log)
    early = net.weights(tmp_path, *settings, "--steps", 3, "--checkpoint", checkpoint)
    log.write_text("".join(whole_log.read_text().splitlines(keepends=True)[:6])[:-9])
    resume = ["--resume", checkpoint, "--log", log]
    assert net.weights(tmp_path, *resume, "--epochs", 4, "--threads", 3) == whole
    assert log.read_text() == whole_log.read_text()
    assert net.weights(tmp_path, *resume, "--steps", 2) == early
    assert "--steps" in run(*net.train, "--resume", checkpoint, "--steps", 3).stderr
    assert "ignoring --seed" in run(*net.train, *resume, "--seed", 6).stderr


@pytest.mark.numeric
def test_a_checkpoint_moves_between_devices_and_kinds_of_optimizer(net, tmp_path):
    other = build(network(foreach=True), tmp_path, flags=["--device", "cpu"])
    checkpoint = tmp_path / "c"
    run(other, *net.train[1:], "--steps", 3, "--checkpoint", checkpoint)
    run(*net.train, "--steps", 6, "--resume", checkpoint, "--checkpoint", checkpoint)
    run(other, *net.train[1:], "--steps", 9, "--resume", checkpoint, "--save", tmp_path / "moved")
    net.weights(tmp_path, "--steps", 9)
    assert_equal(loaded(tmp_path / "moved"), loaded(tmp_path / "weights"), atol=1e-4)


@pytest.mark.large
def test_kills_at_random_moments(net, tmp_path):
    checkpoint, log, chance = tmp_path / "c", tmp_path / "log", random.Random(1)
    run(*net.train, "--shuffle", "--steps", 0, "--checkpoint", checkpoint)
    flags = ["--resume", checkpoint, "--checkpoint", checkpoint, "--every", 7, "--log", log]
    for _ in range(KILLS):
        with net.start(*flags, "--steps", 10**9, "--threads", chance.randint(1, 3)) as process:
            time.sleep(chance.uniform(0, 0.05))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    steps = loaded(checkpoint)["mlower.step"].item() + 5
    assert steps > 5
    whole = net.weights(tmp_path, "--shuffle", "--steps", steps, "--log", tmp_path / "whole")
    assert net.weights(tmp_path, *flags, "--steps", steps) == whole
    assert log.read_text() == (tmp_path / "whole").read_text()


@pytest.mark.numeric
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_the_checkpoint_first(net, number, tmp_path):
    checkpoint, log = tmp_path / "c", tmp_path / "log"
    flags = ["--checkpoint", checkpoint, "--every", 10**9, "--log", log, "--save", tmp_path / "w"]
    with net.start("--steps", 10**9, *flags) as process:
        wait_for_a_line(log, process)
        process.send_signal(number)
    assert (process.returncode, (tmp_path / "w").exists()) == (-number, False)
    step = lines(log)[-1]["step"]
    assert loaded(checkpoint)["mlower.step"] == step
    resumed = net.weights(tmp_path, "--resume", checkpoint, "--steps", step + 2)
    assert resumed == net.weights(tmp_path, "--steps", step + 2)


@pytest.mark.parametrize("system", [{}, {"NO_UNNAMED_FILES": "1"}], ids=["local", "network"])
@pytest.mark.parametrize("option", ["--save", "--checkpoint", "--out"])
def test_each_write_fails_in_turn(net, option, system, tmp_path, monkeypatch):
    net.weights(tmp_path)
    command = [net.binary, "infer"] if option == "--out" else [net.binary, "train"]
    (target := tmp_path / "only" / "target").parent.mkdir()
    command += ["--data", net.file, "--weights", tmp_path / "weights", option, target]
    command += ["--log", tmp_path / "log"] if option == "--checkpoint" else []
    run(*command)
    new, failures = target.read_bytes(), 0
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_PRELOAD", str(MLOWER.parent / "libfailing_writes.so"))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0:exitcode=99")
    for name, value in system.items():
        monkeypatch.setenv(name, value)
    for call in range(1, 100):
        for file in target.parent.iterdir():
            file.unlink()
        target.write_bytes(b"old")
        monkeypatch.setenv("FAIL_WRITE", str(call))
        done = attempt(*command)
        files = {file.name: file.read_bytes() for file in target.parent.iterdir()}
        rescued = files.pop("target.checkpoint", None)
        kept = {"target.old": b"old"} if option == "--checkpoint" else {}
        if done.returncode == 0:
            assert (files, rescued) == ({"target": new} | kept, None)
        else:
            assert done.returncode == 1 and "No space left" in done.stderr
            assert files == {"target": b"old"} or (kept and files == {"target": new} | kept)
            assert bool(rescued) == (option == "--save" and "step 5/5" in done.stderr)
        failures += done.returncode
        if "failing a write" not in done.stderr:
            break
    assert done.returncode == 0
    assert failures >= 8


def test_outputs_are_checked_before_training(net, tmp_path):
    endless, same = [*net.train, "--steps", 10**11], tmp_path / "same"
    for option in ("--save", "--checkpoint", "--log"):
        refused(["No such file", "absent/x"], *endless, option, tmp_path / "absent" / "x")
        refused([tmp_path], *endless, option, tmp_path)
        refused(["would overwrite the data"], *endless, option, net.file)
    refused(["one file"], *endless, "--save", same, "--checkpoint", f"{tmp_path}/./same")
    refused(["No space left"], *endless, "--log", "/dev/full")
    assert list(tmp_path.iterdir()) == []


def test_a_saved_file_keeps_its_link_and_its_permissions(net, tmp_path):
    (real := tmp_path / "real").touch(mode=0o600)
    (tmp_path / "weights").symlink_to(real)
    assert net.weights(tmp_path) == real.read_bytes() != b""
    assert ((tmp_path / "weights").is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    real.unlink()
    assert net.weights(tmp_path) == real.read_bytes()
    if os.geteuid() == 0:
        os.chown(real, 4242, 4243)
        net.weights(tmp_path)
        assert (real.stat().st_uid, real.stat().st_gid) == (4242, 4243)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """After each step its weight, and so its validation loss, is the next number of CURVE."""
    folder = tmp_path_factory.mktemp("scripted")
    module = {"parameters": {"w": "torch.zeros(1)"}, "buffers": {"fixed": "torch.ones(1)"}}
    doc = description({"x": {"shape": [1]}}, ["return x * self.w * self.fixed"], module)
    doc |= {"loss": "output.sum()", "metrics": {"near": "-(output - 5).abs().sum()"}}
    binary = build(doc | {"optimizers": [{"type": "SGD", "lr": 1.0}]}, folder)
    data = saved({"x": -torch.tensor([0.0, *CURVE]).diff()}, folder, "data")
    validation = saved({"x": torch.ones(1)}, folder, "validation")
    return [binary, "train", "--data", data, "--validate", validation, "--every", 1]


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("patience", "monitor", "steps", "best"),
    [(2, "loss", 5, 4), (4, "loss", 10, 2), (2, "loss:max", 4, 6), (3, "near:max", 4, 5)],
)
def test_patience_follows_the_monitor_across_a_resume(
    scripted, patience, monitor, steps, best, tmp_path
):
    log, checkpoint = tmp_path / "log", tmp_path / "c"
    flags = ["--patience", patience, "--log", log, "--save-best", tmp_path / "best"]
    run(*scripted, *flags, "--monitor", monitor, "--steps", 3, "--checkpoint", checkpoint)
    run(*scripted, *flags, "--resume", checkpoint, "--save-trainable", tmp_path / "last")
    assert [line["validation"]["loss"] for line in lines(log)] == CURVE[:steps]
    assert loaded(tmp_path / "best")["w"] == best
    assert loaded(tmp_path / "last") == {"w": CURVE[steps - 1]}
    assert list(tmp_path.glob("*.old*")) == []


def test_a_monitor_that_is_no_metric(scripted):
    refused(["--monitor far", "`loss`, `near`"], *scripted, "--monitor", "far")


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(net):
    plain = run(*net.train).stderr
    assert plain.startswith("step 5/5  loss ") and plain.count("\n") == 1 and "\r" not in plain
    ours, theirs = pty.openpty()
    with net.start("--steps", 10**11, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        shown = os.read(ours, 1000).decode()
        process.kill()
    os.close(ours)
    os.close(theirs)
    assert shown.startswith("\r\x1b[K[....") and " steps/s" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "a command is missing"),
        ("fit", "`fit` is not a command"),
        ("train", "needs --data"),
        ("train d", "unexpected argument `d`"),
        ("train --data", "--data needs a value"),
        ("train --data d --save --shuffle", "--save needs a value"),
        ("train --data d --save a --save b", "twice"),
        ("train --data d --shuffle=yes", "takes no value"),
        ("train --data d --out o", "`train` has no option --out; it is an option of `infer`"),
        ("train --data d --steps -1", "not `-1`"),
        ("train --data d --steps 1e3", "not `1e3`"),
        ("train --data d --steps 1 --epochs 1", "not both"),
        ("train --data d --threads 0", "from 1"),
        ("train --data d --lr-scale nan", "not `nan`"),
        ("train --data d --seed 18446744073709551616", "below 2^64"),
        ("train --data d --save-best b", "needs --validate"),
        ("train --data d --patience 2", "--patience needs --validate"),
        ("train --data d --check c", "no option --check; write it in full, as --checkpoint"),
        ("train --data d --e 1", "as --epochs or --every"),
        ("bench --size batch=2", "build with --set"),
        ("train --data d --fresh x", "need --weights"),
        ("train --data d --weights w --rename x", "OLD=NEW"),
        ("infer --data d", "needs --out"),
    ],
)
def test_bad_usage(net, words, message):
    refused([message], net.binary, *words.split(), status=2)


def test_help_and_info(net):
    shown = " ".join(run(net.binary, "train", "--help").stdout.split())
    assert "--resume C" in shown and "token int64 [4]" in shown and "y float32 [4, 1]" in shown
    assert "y float32" not in run(net.binary, "infer", "--help").stdout
    assert "105 parameters" in run(net.binary, "info").stdout
    info = json.loads(run(net.binary, "info", "--json").stdout)
    assert info["inputs"][0] == {"name": "token", "dtype": "int64", "shape": [4]}
    stored = {row["name"]: row["shape"] for row in info["parameters"] + info["buffers"]}
    assert stored == {k: list(v.shape) for k, v in Reference(network()).state().items()}
    step = info["train_launches"]
    assert len(step) > len(info["infer_launches"]) > 0
    assert any(launch["flops"] >= 2 * 4 * 8 and launch["bytes"] >= 4 * 4 * 8 for launch in step)
    assert f"all {len(step)} " in run(net.binary, "info").stdout
    planned = info["devices"][-1]
    assert planned["train"]["optimizer"] >= 2 * 4 * 105 and planned["infer"]["optimizer"] == 0


@pytest.mark.numeric
def test_bench(net, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_MEMORY", str(192 << 20))  # so that its peak is soon measured
    assert run(net.binary, "bench", "--infer", "--steps", 9).stdout.startswith("infer: 9 steps")
    report = run(net.binary, "bench", "--steps", 3, "--profile").stdout
    assert report.count("100.0%") == 4
    assert "self.norm(self.embed(token) * x)" in report and "measured peak" in report


@pytest.mark.quick
@pytest.mark.parametrize("threads", [1, 2, 3, 17])
def test_the_pool_runs_each_task_once(threads):
    run(MLOWER.parent / "check_pool", threads, 3000)


@pytest.mark.skipif(SANITIZED, reason="it builds with a sanitizer of its own")
def test_the_pool_has_no_races(tmp_path):
    names = ("pool", "base", "error", "machine", "cpus")
    sources = [ROOT / "tests/runtime/check_pool.c", *(ROOT / f"runtime/{n}.c" for n in names)]
    flags = ["-fsanitize=thread", "-O1", "-g", "-D_GNU_SOURCE", "-I", ROOT]
    run("cc", *flags, *sources, "-o", tmp_path / "check")
    for threads in (2, 5):
        run(tmp_path / "check", threads, 1500)
