"""Many threads get enough tasks, and give the same bits as one."""

import json

import pytest
from reference import Reference, load
from safetensors.torch import save_file
from support import MODELS, WORKLOADS, build, run

# What one core gets through in a millisecond.
FLOPS, BYTES = 50e6, 10e6


def launches(binary, threads, *flags):
    trace = binary.with_name("trace.json")
    run(binary, "bench", "--steps", 1, "--threads", threads, "--trace", trace, *flags)
    events = json.loads(trace.read_text())["traceEvents"]
    return [event["args"] | {"name": event["name"]} for event in events if "cat" in event]


@pytest.mark.large
@pytest.mark.parametrize("name", WORKLOADS)
def test_long_launches_keep_64_threads_busy(name, tmp_path):
    model, sizes = WORKLOADS[name]
    binary = build(
        load(MODELS / f"{model}.json", **sizes["cpu"]), tmp_path, flags=["--device", "cpu"]
    )
    for launch in launches(binary, 64) + launches(binary, 64, "--infer"):
        assert launch["tasks"] >= 64 or (launch["flops"] < FLOPS and launch["bytes"] < BYTES), (
            launch
        )


@pytest.mark.parametrize("varies", [False, True])
def test_a_finer_cut_gives_the_same_bits(varies, tmp_path):
    doc = load(MODELS / "digits.json", batch=100, pixels=1500, hidden=200)
    save_file(Reference(doc).sample(2), data := tmp_path / "data.safetensors")
    if varies:
        doc["sizes"] = {"batch": {"min": 1, "max": 300}}
    binary, results, tasks = build(doc, tmp_path, flags=["--device", "cpu"]), set(), {}
    for threads in (1, 2, 7, 64):
        weights, out = tmp_path / f"weights{threads}", tmp_path / f"out{threads}.safetensors"
        flags = ["--data", data, "--threads", threads]
        run(binary, "train", *flags, "--steps", 2, "--save", weights)
        run(binary, "infer", *flags, "--weights", weights, "--out", out)
        results.add((weights.read_bytes(), out.read_bytes()))
        tasks[threads] = max(launches(binary, threads), key=lambda each: each["flops"])["tasks"]
    assert len(results) == 1
    assert tasks[1] <= tasks[2] < tasks[7] < tasks[64]
