"""The example models among real files, interruptions and randomness."""

import json
import signal
import subprocess
import time

import numpy as np
import pytest
import torch
from binaries import saved
from reference import load
from safetensors.torch import load_file
from support import MODELS, Case, attempt, build, losses, run

pytestmark = pytest.mark.numeric


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return Case(load(MODELS / "digits.json", batch=6, hidden=20), tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="module")
def word_lm(tmp_path_factory):
    return Case(load(MODELS / "word_lm.json"), tmp_path_factory.mktemp("word_lm"), batches=5)


def logits(case, folder, weights=None, data=None):
    files = ["--weights", weights or case.weights_file, "--data", data or case.data_file]
    run(case.binary, "infer", *files, "--out", folder / "out.safetensors")
    return load_file(folder / "out.safetensors")["logits"].clone()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_files_wrapper_prefixes(digits, prefix, tmp_path):
    weights = saved({prefix + k: v.double() for k, v in digits.start.items()}, tmp_path)
    assert torch.equal(logits(digits, tmp_path, weights), logits(digits, tmp_path))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_files_half_weights(digits, dtype, tmp_path):
    half = saved({k: v.to(dtype) for k, v in digits.start.items()}, tmp_path, "half")
    full = saved({k: v.to(dtype).float() for k, v in digits.start.items()}, tmp_path, "full")
    assert torch.equal(logits(digits, tmp_path, half), logits(digits, tmp_path, full))


@pytest.mark.parametrize("form", ["<f4", "<f8", ">f4", "fortran"])
def test_files_npy(digits, form, tmp_path):
    image = digits.data["image"].numpy()
    np.save(
        tmp_path / "x.npy", np.asfortranarray(image) if form == "fortran" else image.astype(form)
    )
    got = logits(digits, tmp_path, data=f"image={tmp_path / 'x.npy'}")
    assert torch.equal(got, logits(digits, tmp_path))


def test_files_short_last_batch(digits, tmp_path):
    data = saved({"image": digits.data["image"][:7]}, tmp_path)
    torch.testing.assert_close(logits(digits, tmp_path, data=data), logits(digits, tmp_path)[:7])


@pytest.mark.parametrize(
    ("flag", "spoil", "words"),
    [
        ("--weights", lambda t: {k: v for k, v in t.items() if k != "fc2.bias"}, ["fc2.bias"]),
        ("--weights", lambda t: t | {"fc1.weight": t["fc1.weight"].T}, ["fc1.weight", "[20, 64]"]),
        ("--data", lambda t: t | {"image": t["image"][:, :63]}, ["image", "63", "64"]),
        ("--data", lambda t: t | {"label": t["label"] + 0.5}, ["label"]),
        (
            "--data",
            lambda t: t | {"label": t["label"].index_fill(0, torch.tensor(7), 4321)},
            ["4321"],
        ),
        ("--data", lambda t: t | {"image": t["image"] / 0}, ["step 1"]),
    ],
    ids=["missing", "transposed", "narrow", "fractional", "label_out_of_range", "not_finite"],
)
def test_files_refused(digits, flag, spoil, words, tmp_path):
    files = {"--weights": digits.weights_file, "--data": digits.data_file}
    files[flag] = saved(spoil(digits.start if flag == "--weights" else digits.data), tmp_path)
    out = tmp_path / "trained.safetensors"
    done = attempt(digits.binary, "train", *sum(files.items(), ()), "--steps", 2, "--save", out)
    assert (done.returncode, out.exists()) == (1, False), done.stderr
    assert [word for word in words if word not in done.stderr] == [], done.stderr


@pytest.mark.parametrize("keep", [0, 5, 60, -1])
def test_files_cut_short(digits, keep, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(digits.data_file.read_bytes()[:keep])
    done = attempt(digits.binary, "train", "--data", tmp_path / "cut.safetensors")
    assert done.returncode == 1 and "cut.safetensors" in done.stderr


def trained(case, folder, *flags):
    out = folder / "trained.safetensors"
    run(case.binary, "train", "--data", case.data_file, "--shuffle", "--save", out, *flags)
    return out.read_bytes()


def test_same_seed_same_bits(word_lm, tmp_path):
    runs = [
        trained(word_lm, tmp_path, "--steps", 7, "--seed", 3, "--threads", n) for n in (1, 2, 5)
    ]
    assert runs[0] == runs[1] == runs[2] != trained(word_lm, tmp_path, "--steps", 7, "--seed", 4)


def test_resume_is_exact(word_lm, tmp_path):
    trained(word_lm, tmp_path, "--steps", 7, "--checkpoint", tmp_path / "c")
    resumed = trained(word_lm, tmp_path, "--steps", 12, "--resume", tmp_path / "c")
    assert resumed == trained(word_lm, tmp_path, "--steps", 12)


@pytest.mark.large
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM])
def test_resume_after_a_kill(word_lm, blow, tmp_path):
    checkpoint, log = tmp_path / "c", tmp_path / "log.jsonl"
    train = [word_lm.binary, "train", "--data", word_lm.data_file, "--shuffle"]
    flags = ["--steps", "100000000", "--checkpoint", checkpoint, "--every", "1", "--log", log]
    with subprocess.Popen([*train, *flags]) as process:
        deadline = time.monotonic() + 30
        while not checkpoint.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.2)
        process.send_signal(blow)
    steps = log.read_text().count("\n") + 20
    resumed = trained(word_lm, tmp_path, "--steps", steps, "--resume", checkpoint)
    assert resumed == trained(word_lm, tmp_path, "--steps", steps)


def test_dropout_is_fresh_each_step_and_shared_with_backward(tmp_path):
    forward = ["return F.dropout(self.w, 0.75, self.training) * x"]
    module = {"parameters": {"w": "torch.ones(20000)"}, "inputs": ["x"], "forward": forward}
    doc = {"mlower": 1, "modules": {"M": module}, "model": {"type": "M"}, "loss": "output.sum()"}
    doc |= {"inputs": {"x": {"shape": [1]}}, "optimizers": [{"type": "SGD", "lr": 0.25}]}
    binary, data = build(doc, tmp_path), saved({"x": torch.ones(1)}, tmp_path)
    out, log, kept = tmp_path / "w.safetensors", tmp_path / "log.jsonl", []
    for steps in (1, 2):
        run(binary, "train", "--data", data, "--steps", steps, "--save", out, "--log", log)
        kept.append((1 - load_file(out)["w"]).round())
    assert losses(log)[0].item() == pytest.approx(kept[0].sum().item() * 4, abs=0.6)
    shares = torch.bincount(kept[1].long()) / 20000
    assert shares.tolist() == pytest.approx([9 / 16, 6 / 16, 1 / 16], abs=0.02)


@pytest.mark.large
@pytest.mark.parametrize("name", ["resnet", "prompt_tuning", "word_lm", "gpt"])
def test_initial_values_follow_pytorch(name, tmp_path):
    case, out = Case(load(MODELS / f"{name}.json"), tmp_path), tmp_path / "first.safetensors"
    run(case.binary, "train", "--data", case.data_file, "--steps", 0, "--save", out)
    for key, got in load_file(out).items():
        expected = case.start[key]
        if expected.unique().numel() == 1:
            assert torch.equal(got, expected), key
        elif expected.numel() >= 500:
            assert 0.85 < got.std() / expected.std() < 1.15, key
            assert abs(got.mean()) < 0.2 * expected.std(), key


def test_files_fine_tune_with_a_new_head(digits, tmp_path):
    old = {"net." + k: v for k, v in digits.start.items()} | {"net.fc3.weight": torch.ones(3, 20)}
    flags = ["--weights", saved(old, tmp_path), "--rename", "net.=", "--fresh", "fc3.*"]
    out = tmp_path / "w.safetensors"
    run(digits.binary, "train", "--data", digits.data_file, *flags, "--steps", 0, "--save", out)
    assert torch.equal(load_file(out)["fc2.weight"], digits.start["fc2.weight"])
    assert load_file(out)["fc3.weight"].shape == (10, 20)


def test_files_flat_tokens(word_lm, tmp_path):
    stream, file = torch.randint(0, 203, (2 * 4 * 9 + 5,)), tmp_path / "tokens.bin"
    stream.numpy().astype("<u2").tofile(file)
    rows = {"tokens": stream[:72].view(8, 9), "next_tokens": stream[1:73].view(8, 9).clone()}
    raw = ["--data", f"tokens={file}:uint16", "--data", f"next_tokens={file}:uint16+1"]
    evaluate = [word_lm.binary, "eval", "--weights", word_lm.weights_file, "--json"]
    reports = [run(*evaluate, *data).stdout for data in (raw, ["--data", saved(rows, tmp_path)])]
    assert json.loads(reports[0])["loss"] == json.loads(reports[1])["loss"]


def test_accumulation_equals_a_larger_batch(digits, tmp_path):
    plain, results = digits.doc | {"optimizers": [{"type": "SGD", "lr": 0.1}]}, []
    for batch, count in ((6, 2), (12, 1)):
        binary = build(plain | {"consts": plain["consts"] | {"batch": batch}}, tmp_path)
        out = tmp_path / f"{batch}.safetensors"
        run(binary, "train", *digits.files, "--accumulate", count, "--steps", 3, "--save", out)
        results.append(load_file(out))
    torch.testing.assert_close(*results)


def test_key_order_does_not_matter(tmp_path):
    doc, results = load(MODELS / "gcn.json"), []
    for name, form in (("typed", doc), ("sorted", json.loads(json.dumps(doc, sort_keys=True)))):
        (tmp_path / name).mkdir()
        results.append(trained(Case(form, tmp_path / name), tmp_path / name, "--steps", 0))
    assert results[0] == results[1]


def test_sizes_cover_every_row(digits, tmp_path):
    binary = build(digits.doc | {"sizes": {"batch": [1]}}, tmp_path)
    data = {k: v[:8] for k, v in digits.data.items()}
    files = ["--weights", digits.weights_file, "--data", saved(data, tmp_path)]
    report = json.loads(run(binary, "eval", *files, "--json").stdout)
    expected = torch.nn.functional.cross_entropy(logits(digits, tmp_path)[:8], data["label"])
    assert report["loss"] == pytest.approx(expected.item(), rel=1e-5)
