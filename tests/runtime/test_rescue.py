"""However a run stops, and whatever other runs there are, no work is lost."""

import json
import os
import resource
import select
import shlex
import signal
import subprocess
import time

import pytest
import torch
from binaries import Trainer, description, lines, loaded, network, refused, saved, wait_for_a_line
from support import MLOWER, attempt, build, run

ENDLESS = ["--steps", 10**9]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return Trainer(network(), tmp_path_factory.mktemp("net"))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_resumes(net, said, step, folder, *flags):
    """The message ends with a checkpoint of this step, which goes on as an unbroken run does."""
    (checkpoint,) = shlex.split(said.splitlines()[-1].partition("--resume ")[2])
    assert loaded(checkpoint)["mlower.step"] == step
    flags = [*flags, "--steps", step + 2]
    assert net.weights(folder, *flags, "--resume", checkpoint) == net.weights(folder, *flags)
    return checkpoint


def spoiled_data(net, folder, name, value, row):
    return saved(net.data | {name: net.data[name].index_fill(0, torch.tensor(row), value)}, folder)


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("name", "value", "flags", "step"),
    [
        ("token", 77, [], 3),
        ("x", torch.nan, [], 3),
        ("token", 77, ["--accumulate", 2], 1),
        ("token", 77, ["--checkpoint", "c"], 3),
    ],
)
def test_a_bad_batch_leaves_the_step_before(net, name, value, flags, step, tmp_path):
    data = spoiled_data(net, tmp_path, name, value, 13)
    done = refused(["row 13"], net.binary, "train", "--data", data, "--save", "it's w", *flags)
    kept = check_resumes(net, done.stderr, step, tmp_path, *flags[:2] * ("--accumulate" in flags))
    assert kept == ("c" if "c" in flags else "it's w.checkpoint")


@pytest.mark.numeric
def test_a_rescue_goes_back_before_the_parameters_were_spoiled(tmp_path):
    """Step 3 makes `w[1]` NaN with a finite loss, and step 12 is the next to read it."""
    inputs = {"x": {"shape": [1]}, "at": {"shape": [1], "dtype": "int64"}}
    doc = description(
        inputs, ["return (self.w[at] * x).sqrt()"], {"parameters": {"w": "torch.ones(2)"}}
    )
    binary = build(doc | {"loss": "output.sum()", "optimizers": [{"type": "SGD"}]}, tmp_path)
    x, at = torch.ones(12), torch.zeros(12, dtype=torch.int64)
    x[2], at[2], at[11] = 0, 1, 1
    train = [binary, "train", "--data", saved({"x": x, "at": at}, tmp_path), "--save", "w"]
    refused(["`w`"], *train, "--steps", 5)
    assert not list(tmp_path.glob("w*"))
    refused(["step 12:", "from step 2, add --resume w.checkpoint"], *train)
    assert loaded("w.checkpoint")["w"].isfinite().all()


@pytest.mark.numeric
def test_a_bad_validation_batch_loses_no_training(net, tmp_path):
    flags = ["--validate", spoiled_data(net, tmp_path, "token", 77, 5), "--save", "w"]
    check_resumes(net, refused(["validation after step 5"], *net.train, *flags).stderr, 5, tmp_path)


def test_a_long_run_keeps_a_checkpoint_until_it_has_saved(net, tmp_path):
    hurried = ["env", f"LD_PRELOAD={MLOWER.parent / 'libfailing_writes.so'}", "HURRY=1"]
    hurried += ["ASAN_OPTIONS=verify_asan_link_order=0", net.binary, "train", "--threads", 1]
    shards = ["--data", net.file] * 3 + ["--data", spoiled_data(net, tmp_path, "token", 77, 17)]
    done = refused(["step 20:"], *hurried, *shards, "--save", "w")
    assert "repeating the steps after 0" not in done.stderr
    check_resumes(net, done.stderr, 19, tmp_path)
    run(*hurried, "--data", net.file, "--steps", 20, "--save", "w")
    assert sorted(file.name for file in tmp_path.glob("w.*")) == ["w.checkpoint.old"]


def stopped(net, log, stop, *flags, data=None):
    """The status and the messages of an endless run, to which `stop` happens after a step."""
    command = [net.binary, "train", "--data", data or net.file, *ENDLESS, "--log", log, *flags]
    with subprocess.Popen([*map(str, command)], stderr=subprocess.PIPE, text=True) as process:
        wait_for_a_line(log, process)
        stop(process)
        said = process.communicate()[1]
    return process.returncode, said


@pytest.mark.numeric
def test_a_signal_and_a_folder_that_is_gone(net, tmp_path):
    (folder := tmp_path / "gone").mkdir()

    def stop(process):
        folder.rmdir()
        process.send_signal(signal.SIGTERM)

    status, said = stopped(net, log := tmp_path / "log", stop, "--save", "gone/w")
    assert status == -signal.SIGTERM
    assert check_resumes(net, said, len(lines(log)), tmp_path) == "w.checkpoint"


def test_an_ignored_signal_stays_ignored(net, tmp_path):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        status, _ = stopped(net, tmp_path / "log", lambda p: (p.send_signal(2), p.terminate()))
    finally:
        signal.signal(signal.SIGINT, before)
    assert status == -signal.SIGTERM


@pytest.mark.numeric
@pytest.mark.parametrize("kept", [0, 400], ids=["to nothing", "within a page"])
def test_data_cut_short_during_a_run(net, kept, tmp_path):
    data, log = saved(net.data, tmp_path), tmp_path / "log"

    def cut(_):
        with data.open("r+b") as file:
            file.truncate(kept)

    status, said = stopped(net, log, cut, "--save", "w", data=data)
    assert status == 1 and f"{data} was cut short" in said
    check_resumes(net, said, len(lines(log)), tmp_path)


def test_a_log_whose_reader_leaves(net, tmp_path):
    flags = [*ENDLESS, "--save", "w", "--log", "/dev/stdout"]
    with net.start(*flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert json.loads(process.stdout.readline())["step"] == 1
        process.stdout.close()
        said = process.stderr.read()
    assert process.returncode == 1 and "cannot write /dev/stdout" in said
    assert said.endswith("--resume w.checkpoint\n") and loaded("w.checkpoint")["mlower.step"] > 0


def test_a_signal_ends_a_run_whose_log_is_full(net):
    reader, writer = os.pipe()
    flags = [*ENDLESS, "--save", "w", "--log", "/dev/stdout"]
    with net.start(*flags, stdout=writer, stderr=writer) as process:
        while select.select([], [writer], [], 0)[1] and process.poll() is None:
            time.sleep(0.005)
        process.terminate()
        try:
            assert process.wait(timeout=120) == -signal.SIGTERM
        finally:
            os.close(reader)
            os.close(writer)
    assert loaded("w.checkpoint")["mlower.step"] > 0


def test_a_report_whose_reader_has_left_ends_silently(net):
    reader, writer = os.pipe()
    os.close(reader)
    command = [net.binary, "bench", "--steps", "1", "--profile"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


def test_a_log_shares_a_file_and_never_a_closed_stream(net, tmp_path):
    validated = [*net.train, "--validate", net.file, "--every", 2, "--log"]
    script = 'echo earlier; "$@" /dev/stdout 2>&1; "$@" log 2>&-'
    run("sh", "-c", f"({script}) > out", "sh", *validated)
    first, *rest = (tmp_path / "out").read_text().splitlines()
    assert (first, sum(line.startswith("step ") for line in rest)) == ("earlier", 4)
    assert [json.loads(line) for line in rest if line.startswith("{")] == lines(tmp_path / "log")


def test_the_files_of_other_runs_are_kept(net, tmp_path):
    flags = ["--validate", net.file, "--checkpoint", "c", "--log", "log", "--save-best", "best"]
    names, earlier = ("c", "log", "best"), []
    run(*net.train, "--steps", 2, "--seed", 9, "--checkpoint", "other")
    for further in (["--steps", 7], ["--steps", 3], ["--resume", "other"]):
        said = run(*net.train, *flags, *further).stderr
        assert said.count("is kept as") == 3 * bool(earlier)
        earlier.append([(tmp_path / name).read_bytes() for name in names])
    for ending, contents in zip((".old", ".old2"), earlier, strict=False):
        assert [(tmp_path / (name + ending)).read_bytes() for name in names] == contents
    assert "is kept as" not in run(*net.train, *flags, "--resume", "c", "--steps", 9).stderr
    assert [line["step"] for line in lines(tmp_path / "log")] == [*range(3, 10)]


def test_the_files_of_a_live_run_are_refused(net, tmp_path):
    def intrude(process):
        try:
            refused(["another run is writing c"], *net.train, "--checkpoint", "c")
            refused(["another run is writing log"], *net.train, "--log", "log")
        finally:
            process.kill()

    stopped(net, tmp_path / "log", intrude, "--checkpoint", "c", "--every", 10**9)
    run(*net.train, "--checkpoint", "c", "--log", "log")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["c", "log", "log.old"]


def test_a_limit_on_file_size_is_found_before_the_first_step(net, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))

    with net.start("--save", "w", "--log", "log", stderr=subprocess.PIPE, preexec_fn=limit) as job:
        assert b"cannot write w, which needs" in job.stderr.read()
    assert (job.returncode, list(tmp_path.iterdir())) == (1, [])


def test_a_mounted_file_is_refused_before_the_first_step(net):
    mounted = ["unshare", "-rm", "sh", "-c", 'touch a b; mount --bind a b && exec "$@"', "sh"]
    if attempt("env", *mounted, "true").returncode:
        pytest.skip("needs a mount namespace")
    refused(["b: it is a mount point"], *mounted, *net.train, *ENDLESS, "--save", "b")
