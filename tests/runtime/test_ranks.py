"""Training under `mpirun`, against one process that accumulates as many batches."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from binaries import assert_equal, lines, loaded, network, planned, refused, saved, wait_for_a_line
from reference import Reference, load
from safetensors.torch import load_file
from support import DEVICE, MLOWER, MODELS, ON_ONE_MACHINE, Case, attempt, build, losses, run, write
from written_steps import FIT, routed

pytestmark = pytest.mark.skipif(not shutil.which("mpicc"), reason="needs Open MPI")

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]


@pytest.fixture(scope="module", autouse=True)
def _one_machine():
    """Ranks may outnumber the cores. Open MPI leaks, so no leak is sought."""
    settings = ON_ONE_MACHINE | {"mpi_yield_when_idle": "1", "hwloc_base_binding_policy": "none"}
    settings["odls_base_sigkill_timeout"] = "0"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"OMPI_MCA_{name}", value)
        patch.setenv("LSAN_OPTIONS", "detect_leaks=0")
        yield


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    doc = load(MODELS / "gpt.json") | {"optimizers": [{"type": "SGD", "lr": 0.1, "momentum": 0.9}]}
    return Case(doc, tmp_path_factory.mktemp("gpt"), flags=["--distributed"], batches=6)


def mpirun(ranks, *command):
    return [*MPIRUN, "-n", ranks, *command]


@pytest.mark.numeric
@pytest.mark.parametrize(("ranks", "count"), [(2, 1), (3, 1), (2, 2)])
def test_ranks_equal_accumulation(gpt, ranks, count, tmp_path):
    many = mpirun(ranks, gpt.binary, "train", "--accumulate", count)
    one = [gpt.binary, "train", "--accumulate", ranks * count]
    results = []
    for name, command in (("many", many), ("one", one)):
        out, log = tmp_path / f"{name}.safetensors", tmp_path / f"{name}.jsonl"
        run(*command, *gpt.files, "--shuffle", "--steps", 4, "--save", out, "--log", log)
        results.append((load_file(out), losses(log)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.numeric
def test_ranks_recompute(gpt, tmp_path):
    budget = planned(gpt.binary) * 19 // 20
    lean = build(gpt.doc, tmp_path, flags=["--distributed", "--memory", budget])
    assert planned(lean) <= budget
    outs = [tmp_path / "plain", tmp_path / "lean"]
    for binary, out in zip((gpt.binary, lean), outs, strict=True):
        run(*mpirun(2, binary, "train", *gpt.files, "--steps", 2, "--save", out))
    torch.testing.assert_close(*map(load_file, outs), rtol=1e-5, atol=1e-6)


@pytest.mark.numeric
def test_one_rank_follows_pytorch(gpt):
    gpt.check_training(steps=2)


@pytest.mark.numeric
def test_each_backward_of_a_written_step_is_averaged(tmp_path):
    """The GAN's losses are means over rows, so two ranks equal one process with twice the batch."""
    docs = [load(MODELS / "gan.json", batch=rows) for rows in (32, 16)]
    for optimizer in docs[0]["optimizers"] + docs[1]["optimizers"]:
        optimizer |= {"lr": 0.01, "eps": 1e-3}
    case, binary = Case(docs[0], tmp_path), build(docs[1], tmp_path, "ranks", ["--distributed"])
    out, log = tmp_path / "many.safetensors", tmp_path / "many.jsonl"
    run(*mpirun(2, binary, "train", *case.files, "--steps", 3, "--save", out, "--log", log))
    alone = case.train(case.binary, 3)
    torch.testing.assert_close((load_file(out), losses(log)), alone, rtol=1e-4, atol=1e-5)
    launches = json.loads(run(binary, "info", "--json").stdout)["train_launches"]
    assert sum(launch["kernel"].startswith("all_reduce") for launch in launches) == 2


@pytest.mark.numeric
def test_a_branch_that_one_rank_takes_updates_on_all(tmp_path):
    case = Case(routed(), tmp_path, flags=["--distributed"], batches=12)
    step = [FIT, "if step >= 0:", "    loss.backward()"]
    step += ["nn.utils.clip_grad_norm_(self.parameters(), 0.4)"]
    step += [f"{optimizer['name']}.step()" for optimizer in case.doc["optimizers"]]
    written = build(routed(*step, "return loss"), tmp_path, "written", ["--distributed"])

    def train(*command):
        run(*command, *case.files, "--steps", 6, "--save", tmp_path / "out")
        return loaded(tmp_path / "out")

    for binary, count in ((case.binary, 1), (case.binary, 2), (written, 1)):
        many = train(*mpirun(2, binary, "train", "--accumulate", count))
        assert_equal(many, train(case.binary, "train", "--accumulate", 2 * count), atol=2e-5)


@pytest.mark.numeric
def test_ranks_must_agree_on_a_backward(tmp_path):
    doc = routed(FIT, "if x[0, 0] > 0:", "    loss.backward()", "opt.step()", "return loss")
    case = Case(doc, tmp_path, flags=["--distributed"], batches=12)
    refused(["others do not"], *mpirun(2, case.binary, "train", *case.files, "--steps", 6))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's ranks stop without saving")
def test_sizes_that_do_not_fit_on_one_rank_lose_nothing(tmp_path):
    doc = routed() | {"loss": "F.mse_loss(output[x[:, 0] < 9], y[y[:, 0] < 9])"}
    case = Case(doc, tmp_path, flags=["--distributed"], batches=6)
    case.data["x"][40, 0] = 10
    files = ["--weights", case.weights_file, "--data", saved(case.data, tmp_path)]
    train = mpirun(2, case.binary, "train", *files, "--steps", 3, "--save", tmp_path / "out")
    refused(["do not fit", "to go on from step 2"], *train)


@pytest.mark.numeric
def test_ranks_may_run_different_variants(tmp_path):
    """The last rank's short batch goes through another layer."""
    doc = routed() | {"consts": {"rows": 8}, "sizes": {"rows": {"min": 1, "max": 8}}}
    doc["inputs"]["x"]["shape"][0] = doc["targets"]["y"]["shape"][0] = "rows"
    doc["modules"]["Net"]["forward"] = [
        "return (self.experts[0] if len(x) > 4 else self.experts[1])(self.net(x))"
    ]
    case = Case(doc, tmp_path, flags=["--distributed"], batches=4)
    data = saved({name: rows[:27] for name, rows in case.data.items()}, tmp_path)
    train = [case.binary, "train", "--weights", case.weights_file, "--data", data, "--steps", 4]
    run(*mpirun(2, *train), "--save", tmp_path / "many")
    run(*train, "--accumulate", 2, "--save", tmp_path / "one")
    assert_equal(loaded(tmp_path / "many"), loaded(tmp_path / "one"), atol=2e-5)
    assert not torch.equal(
        loaded(tmp_path / "many")["experts.1.bias"], case.start["experts.1.bias"]
    )


def test_a_checkpoint_without_state_resumes_on_any_number(gpt, tmp_path):
    train = [gpt.binary, "train", *gpt.files]
    run(*mpirun(2, *train), "--steps", 2, "--checkpoint", tmp_path / "c")
    train += ["--accumulate", 2, "--steps", 4]
    run(*train, "--resume", tmp_path / "c", "--save", tmp_path / "resumed")
    run(*train, "--save", tmp_path / "whole")
    assert_equal(loaded(tmp_path / "resumed"), loaded(tmp_path / "whole"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_buckets_are_sent_during_backward(device):
    flags = ["--distributed", "--device", device, "--set", "width=128", "--set", "depth=4"]
    dump = run(MLOWER, "dump", MODELS / "gpt.json", *flags).stdout

    def launches(entry):
        body = dump.split(f"entry {entry}")[1].split("\nentry ")[0]
        return "".join(word[:2] for word in re.findall(r"\b(all_reduce|await|matmul)\w+\(", body))

    assert re.fullmatch(r"((ma)+al){3,5}(aw){3,5}", launches("train"))
    assert re.fullmatch("(ma)+", launches("accumulate"))


@pytest.mark.parametrize(
    ("keys", "flags"),
    [({}, ["--emit", "lib"]), ({}, ["--device", "cuda:0"]), ({"device": "cuda:1"}, [])],
)
def test_what_cannot_be_distributed(keys, flags, tmp_path):
    file = write(network() | keys, tmp_path)
    refused(["error[unsupported]"], MLOWER, "build", file, "--distributed", *flags)


def test_building_without_mpi(tmp_path):
    command = [MLOWER, "build", write(network(), tmp_path), "--distributed", "-o", tmp_path / "m"]
    refused(["`mpicc`", "libopenmpi-dev"], "env", "PATH=/nowhere", *command)


class Team:
    """A model with state, buffers and dropout, and six batches for it."""

    def __init__(self, folder):
        self.binary = build(network(), folder, flags=["--distributed"])
        self.data = Reference(network()).sample(6)
        self.file = saved(self.data, folder, "data")
        self.alone = [self.binary, "train", "--data", self.file]
        self.train = mpirun(2, *self.alone, "--shuffle")

    def weights(self, folder, *flags):
        run(*self.train, *flags, "--save", folder / "weights")
        return (folder / "weights").read_bytes()


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    return Team(tmp_path_factory.mktemp("team"))


@pytest.mark.numeric
def test_each_rank_resumes_its_own_state(team, tmp_path):
    checkpoint = tmp_path / "c"
    run(*team.train, "--steps", 4, "--checkpoint", checkpoint, "--validate", team.file)
    own = {name for name in loaded(checkpoint) if name.startswith("mlower.rank1.")}
    assert own == {f"mlower.rank1.{k}" for k in ("last", "norm.running_mean", "norm.running_var")}
    resumed = team.weights(tmp_path, "--steps", 7, "--resume", checkpoint)
    assert resumed == team.weights(tmp_path, "--steps", 7)
    refused(["written by 2 ranks", "`last`"], *team.alone, "--resume", checkpoint)


def test_ranks_draw_different_masks(team, tmp_path):
    data = saved({name: rows[:4] for name, rows in team.data.items()}, tmp_path)
    for ranks in (1, 2):
        log = ["--steps", 1, "--log", tmp_path / str(ranks)]
        run(*mpirun(ranks, team.binary, "train", "--data", data), *log)
    assert lines(tmp_path / "1") != lines(tmp_path / "2")


def test_the_leader_alone_prints(team, tmp_path):
    done = run(*team.train, "--validate", team.file, "--save", tmp_path / "w")
    assert (done.stderr.count("validation:"), done.stderr.count("step 3/3")) == (1, 1)
    evaluate = [team.binary, "eval", "--data", team.file, "--weights", tmp_path / "w", "--json"]
    assert f"loss {json.loads(run(*mpirun(2, *evaluate)).stdout)['loss']:.6g}" in done.stderr
    timed = run(*mpirun(2, team.binary, "bench", "--steps", 3, "--profile")).stdout
    assert timed.count("on 2 ranks of ") == timed.count("all_reduce") == 1
    assert int(timed.split("ranks of ")[1].split()[0]) <= max(len(os.sched_getaffinity(0)) // 2, 1)
    assert refused(["--x"], *team.train, "--x", status=2).stderr.count("error:") == 1


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("token", 987654, "index 987654"), ("x", torch.nan, "the loss is not finite")],
)
def test_one_bad_row_ends_every_rank(team, name, value, words, tmp_path):
    spoiled = team.data | {name: team.data[name].index_fill(0, torch.tensor(21), value)}
    files = ["--data", saved(spoiled, tmp_path), "--save", tmp_path / "w", "--epochs", 9]
    files += ["--checkpoint", tmp_path / "c", "--every", 2]
    done = attempt(*mpirun(2, team.binary, "train", *files), timeout=60)
    assert (done.returncode, done.stderr.count("error:")) == (1, 1)
    assert f"rank 1: step 3: {words}" in done.stderr and "row 21" in done.stderr
    assert not (tmp_path / "w").exists()
    assert loaded(tmp_path / "c")["mlower.step"] == 2


@pytest.mark.numeric
def test_all_ranks_go_back_to_the_last_good_step(team, tmp_path):
    spoiled = team.data | {"token": team.data["token"].index_fill(0, torch.tensor(21), 77)}
    train = mpirun(2, team.binary, "train", "--validate", team.file, "--patience", 9, "--data")
    rescued = tmp_path / "w.checkpoint"
    refused([f"--resume {rescued}"], *train, saved(spoiled, tmp_path), "--save", tmp_path / "w")
    run(*mpirun(2, *team.alone), "--steps", 2, "--checkpoint", tmp_path / "c")
    assert rescued.read_bytes() == (tmp_path / "c").read_bytes()


def test_the_launcher_of_another_mpi(team):
    refused(["PMI_SIZE", "--mpi=pmix"], "env", "PMI_SIZE=2", *team.alone)


def test_a_leader_that_cannot_write_ends_every_rank(team):
    done = attempt(*team.train, "--steps", 10**9, "--log", "/dev/full", timeout=60)
    assert done.returncode == 1 and "rank 0: cannot write /dev/full" in done.stderr


def test_ranks_that_differ_are_refused(team, gpt, tmp_path):
    shorter = saved({name: rows[:20] for name, rows in team.data.items()}, tmp_path)
    run(*team.alone, "--steps", 1, "--save", tmp_path / "w")
    for other, words in (
        ([gpt.binary, "train", *gpt.files], "its binary"),
        ([team.binary, "train", "--data", shorter], "size of its data"),
        ([*team.alone, "--shuffle"], "its options"),
        ([*team.alone, "--weights", tmp_path / "w"], "its parameters"),
        ([team.binary, "train", "--data", tmp_path / "absent"], "No such file"),
    ):
        refused(["rank 1: ", words], *mpirun(1, *team.alone, ":", "-n", 1, *other))


def process_of_rank(launcher, rank):
    tasks = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    for child in (pid for task in tasks for pid in task.read_text().split()):
        if f"OMPI_COMM_WORLD_RANK={rank}\0".encode() in Path(f"/proc/{child}/environ").read_bytes():
            return int(child)
    raise AssertionError(f"there is no rank {rank}")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_resumes_after_one_rank_is_stopped(team, number, tmp_path):
    checkpoint, log = tmp_path / "c", tmp_path / "log"
    flags = ["--steps", 10**9, "--checkpoint", checkpoint, "--every", 5, "--log", log]
    with subprocess.Popen([*map(str, team.train + flags)]) as launcher:
        wait_for_a_line(log, launcher, count=12)
        os.kill(process_of_rank(launcher, 1), number)
        assert launcher.wait(timeout=60) == 128 + number
    step = loaded(checkpoint)["mlower.step"].item()
    assert step >= 10 and (number == signal.SIGKILL or step == lines(log)[-1]["step"])
    resumed = team.weights(tmp_path, "--steps", step + 3, "--resume", checkpoint)
    assert resumed == team.weights(tmp_path, "--steps", step + 3)


@pytest.mark.numeric
@pytest.mark.skipif(DEVICE == "cpu", reason="about GPUs")
def test_more_ranks_than_gpus(team):
    few = ["env", "SIMULATED_GPU_DEVICES=2", "CUDA_VISIBLE_DEVICES=0,1"]
    refused(["rank 2: ", "one rank for each GPU"], *few, *mpirun(3, *team.alone))


@pytest.mark.numeric
@pytest.mark.skipif(DEVICE == "cpu", reason="about GPUs")
def test_sums_run_inside_the_graph(team, tmp_path):
    counters = tmp_path / "counters.json"
    counted = ["env", f"SIMULATED_GPU_COUNTERS={counters}", *team.alone, "--steps", 9]
    run(*mpirun(1, *counted, ":", "-n", 1, *team.alone, "--steps", 9))
    if not counters.exists():
        pytest.skip("only the simulated GPU counts")
    counts = json.loads(counters.read_text())
    assert (counts["graph_launches"], counts["all_reduces"]) == (8, 9)
    assert counts["bytes_all_reduced"] == 9 * 4 * 105


on_the_simulated_gpu = pytest.mark.skipif(
    DEVICE == "cpu" or "MLOWER_BUFFER_GAP" not in os.environ, reason="plants a fault there"
)


@pytest.mark.numeric
@on_the_simulated_gpu
def test_ranks_use_graphs_together_or_not_at_all(team):
    def one_rank_with(setting):
        train = [*team.alone, "--steps", 4]
        return mpirun(1, *train, ":", "-n", 1, "env", setting, *train)

    run(*one_rank_with("MLOWER_CUDA_GRAPHS=0"))
    lost = one_rank_with("SIMULATED_GPU_FAIL=cuGraphInstantiateWithFlags")
    refused(["rank 1: ", "graph was lost", "cuGraphInstantiate failed", "help:"], *lost)


@pytest.mark.numeric
@on_the_simulated_gpu
@pytest.mark.parametrize("command", [["bench", "--steps", 6], ["bench", "--steps", 2, "--profile"]])
def test_a_broken_link_ends_the_wait(team, command):
    broken = ["env", "SIMULATED_GPU_LINK_BREAKS_AFTER=3", team.binary, *command]
    refused(["a sum over the ranks failed", "network error"], *broken)
