"""CUDA binaries on the simulated GPU: what a step costs, several devices, and each refusal."""

import json
import os
import shutil

import pytest
import support
import torch
from binaries import description, refused
from reference import load
from safetensors.torch import save_file
from simulation import SIMULATE, counters, with_settings
from support import MLOWER, MODELS, Case, attempt, build, run

LOSES_GRAPHS = {"SIMULATED_GPU_FAIL": "cuGraphInstantiateWithFlags"}


@pytest.fixture(scope="module", autouse=True)
def simulated_gpu():
    """Builds for CUDA, and gives every command the environment that the script would."""
    with pytest.MonkeyPatch.context() as patch:
        for setting in run(SIMULATE, "env", "-0").stdout.split("\0")[:-1]:
            patch.setenv(*setting.split("=", 1))
        patch.delenv("MLOWER_CUDA_GRAPHS", raising=False)
        patch.setenv("MLOWER_CUDA_ARCH", "compute_90")  # which spares the time of ptxas
        patch.setattr(support, "DEVICE", "cuda")
        yield


@pytest.fixture(scope="module")
def digits(simulated_gpu, tmp_path_factory):
    """It has a cubin for sm_80 and its PTX, so the default sm_90 needs the PTX."""
    doc = load(MODELS / "digits.json", batch=6, hidden=20)
    return Case(doc, tmp_path_factory.mktemp("digits"), flags=["--arch", "sm_80"])


def ten_more_steps(case, **settings):
    """What each counter gains from steps 11 to 20."""
    train = ["train", *case.files, "--log", case.folder / "steps.jsonl", "--every", 99]
    few, many = (counters(case, *train, "--steps", n, **settings) for n in (10, 20))
    assert many["unfreed_allocations"] == 0
    return {name: many[name] - few[name] for name in many}


@pytest.mark.quick
def test_a_step_is_one_graph_launch(digits):
    gain = ten_more_steps(digits)
    assert gain["graph_launches"] == 10
    idle = ["launches", "graphs", "allocations", "pinned_allocations", "waits_on_latest"]
    assert {name: gain[name] for name in idle} == dict.fromkeys(idle, 0)


def test_independent_launches_overlap_and_those_that_share_memory_do_not(tmp_path):
    """A segment's first run is on its streams too, where the simulated GPU sees any race."""
    doc = load(MODELS / "gan.json", batch=8, features=6, latent=4, width=8)
    case = Case(doc, tmp_path)
    dump = [MLOWER, "dump", tmp_path / "model.json", "--device", "cuda", "--format", "llvm"]
    assert "call void @mlrt_gpu_await_stream" in run(*dump).stdout
    results = set()
    for graphs in ("required", 0):
        train = [case.binary, "train", *case.files, "--steps", 3, "--save", tmp_path / "saved"]
        run(*with_settings({"MLOWER_CUDA_GRAPHS": graphs}, *train))
        results.add((tmp_path / "saved").read_bytes())
    assert len(results) == 1


def test_graphs_change_no_bit(digits):
    gain = ten_more_steps(digits, MLOWER_CUDA_GRAPHS=0)
    assert gain["graph_launches"] == gain["waits_on_latest"] == 0 < gain["launches"]
    saved, results = digits.folder / "saved.safetensors", set()
    for settings in (
        {},
        {"MLOWER_CUDA_GRAPHS": 0},
        LOSES_GRAPHS,
        {"SIMULATED_GPU_ARCH": 86},
    ):
        counters(digits, "train", *digits.files, "--steps", 6, "--save", saved, **settings)
        results.add(saved.read_bytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "CUDA graphs: 4 launches\n"),
        ({"SIMULATED_GPU_FAIL": "cublasLtMatmul"}, "CUDA graphs: 4 launches\n"),
        ({"MLOWER_CUDA_GRAPHS": 0}, "0 launches; graphs were lost: MLOWER_CUDA_GRAPHS is 0"),
        (LOSES_GRAPHS, "0 launches; graphs were lost: cuGraphInstantiate failed"),
    ],
)
def test_bench_says_whether_graphs_ran(digits, settings, words):
    assert words in run(*with_settings(settings, digits.binary, "bench", "--steps", 5)).stdout


def test_a_required_graph_may_not_be_lost(digits):
    bench = with_settings({"MLOWER_CUDA_GRAPHS": "required"}, digits.binary, "bench", "--steps", 3)
    run(*bench)
    refused(["graph was lost", "cuGraphInstantiate failed"], *with_settings(LOSES_GRAPHS, *bench))


def test_by_default_no_gpu_needs_a_driver_as_new_as_nvrtc(monkeypatch, tmp_path):
    monkeypatch.delenv("MLOWER_CUDA_ARCH")
    binary = build(description({"x": {"shape": [3]}}, ["return x + 1"]), tmp_path)
    # PTX serves the generations that have no cubin, and it is no older than it has to be.
    assert binary.read_bytes().count(b"\n.target sm_100") == 1
    without_ptx = {"SIMULATED_GPU_DRIVER": 13000}
    for architecture in (75, 89, 90, 103, 120):
        settings = without_ptx | {"SIMULATED_GPU_ARCH": architecture}
        run(*with_settings(settings, binary, "bench", "--steps", 1))
    run(*with_settings({"SIMULATED_GPU_ARCH": 110}, binary, "bench", "--steps", 1))


def test_a_build_may_hold_ptx_alone(tmp_path):
    doc = description({"x": {"shape": [3]}}, ["return x + 1"])
    binary = build(doc, tmp_path, flags=["--arch", "compute_80"])
    assert b"\n.target sm_80" in binary.read_bytes() and b".nv.info" not in binary.read_bytes()
    run(binary, "bench", "--steps", 1)


def test_ptx_serves_a_newer_gpu(digits):
    digits.check_outputs()
    digits.check_training()


def test_foreach_scalars_go_up_without_a_wait(tmp_path):
    doc = load(MODELS / "digits.json", batch=6, hidden=20)
    doc["optimizers"][0]["foreach"] = True
    gain = ten_more_steps(Case(doc, tmp_path))
    assert (gain["graph_launches"], gain["waits_on_latest"]) == (10, 0)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_precision_reaches_cublas(precision, digits, tmp_path):
    case = Case(digits.doc, tmp_path, flags=["--precision", precision])
    counted = counters(case, "train", *case.files, "--steps", 1)
    assert counted[f"matmuls_{precision}"] == counted["matmuls"] > 0


def test_the_update_keeps_the_bf16_copies_fresh(digits, tmp_path):
    """A resumed run casts them from the weights, so it must equal one that has carried them."""
    case = Case(digits.doc, tmp_path, flags=["--precision", "bf16"])
    unbroken, resumed, checkpoint = (tmp_path / name for name in ("unbroken", "resumed", "c"))
    for flags in ([], ["--accumulate", 2]):
        train = [case.binary, "train", "--data", case.data_file, *flags]
        run(*train, "--steps", 5, "--save", unbroken)
        run(*train, "--steps", 3, "--checkpoint", checkpoint)
        run(*train, "--steps", 5, "--resume", checkpoint, "--save", resumed)
        assert unbroken.read_bytes() == resumed.read_bytes()
        checkpoint.unlink()


@pytest.mark.large
def test_global_accesses_use_their_sectors(tmp_path):
    doc = load(MODELS / "gpt.json", batch=1, context=32, vocab=96, width=64, heads=1, depth=1)
    case, file = Case(doc, tmp_path, flags=["--precision", "bf16"]), tmp_path / "traffic.json"
    counters(case, "train", *case.files, "--steps", 1, SIMULATED_GPU_TRAFFIC=file)
    kernels = json.loads(file.read_text()).values()
    assert sum(k["used_bytes"] for k in kernels) > 0.9 * sum(k["sector_bytes"] for k in kernels)


def test_profile_times_each_kernel(digits):
    report = run(digits.binary, "bench", "--steps", 2, "--profile").stdout
    assert "matmul" in report and "F.cross_entropy(logits, label)" in report


def relay(width):
    """A chain that crosses from the CPU to two GPUs and back, more than once."""
    places = {"first": "cpu", "second": "cuda:0", "third": "cuda:2", "fourth": "cpu"}
    sizes = {"in_features": width, "out_features": width}
    layers = {name: {"type": "Linear", **sizes, "device": place} for name, place in places.items()}
    forward = [
        "h = self.first(x).tanh()",
        "a = self.second(h.to('cuda:0')).tanh()",
        "b = self.third(a.to('cuda:2') + self.first(h).to('cuda:2')).tanh()",
        "return self.second(b.to('cuda:0') * a) + self.fourth(b.cpu()).to('cuda:0')",
    ]
    return {
        "mlower": 1,
        "modules": {"Relay": {"layers": layers, "inputs": ["x"], "forward": forward}},
        "model": {"type": "Relay"},
        "inputs": {"x": {"shape": [700, width]}},
        "loss": "output.square().mean()",
        "clip_grad_norm": 0.5,
        "optimizers": [{"type": "SGD", "lr": 0.1, "momentum": 0.5}],
    }


def test_program_spans_the_cpu_and_two_gpus(tmp_path):
    case = Case(relay(9), tmp_path)
    case.check_outputs()
    case.check_training(steps=7)
    linked = counters(case, "train", *case.files)
    apart = counters(case, "train", *case.files, SIMULATED_GPU_FAIL="cuCtxEnablePeerAccess")
    assert linked["bytes_between_devices"] == apart["bytes_through_host"] > 0
    assert linked["bytes_through_host"] == 0
    done = attempt(*with_settings({"SIMULATED_GPU_DEVICES": 2}, case.binary, "train", *case.files))
    assert done.returncode == 1
    assert "uses cuda:2, but the driver finds only 2 GPUs" in done.stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"SIMULATED_GPU_DEVICES": 0}, ["finds no GPU", "CUDA_VISIBLE_DEVICES"]),
        ({"SIMULATED_GPU_MEMORY": 1 << 20}, ["cuda:0", "out of memory", "smaller batch"]),
        ({"SIMULATED_GPU_MEMORY": (32 << 20) + 4096}, ["out of memory", "smaller batch"]),
        ({"SIMULATED_GPU_DRIVER": 11080}, ["too old", "update the driver"]),
        ({"SIMULATED_GPU_DRIVER": 12040}, ["too old", "12.4", "update the driver"]),
        ({"SIMULATED_GPU_ARCH": 75}, ["not built for cuda:0", "--arch sm_75"]),
        ({"MLOWER_CUDA_LIBRARIES": os.devnull}, ["cuBLAS is missing", "libcublas.so.13"]),
    ],
    ids=["no_gpu", "tiny_gpu", "full_gpu", "ancient_driver", "old_driver", "old_gpu", "no_cublas"],
)
def test_environment_is_refused_with_a_remedy(digits, settings, words):
    done = attempt(*with_settings(settings, digits.binary, "train", *digits.files))
    assert done.returncode == 1, done.stderr
    assert [word for word in [*words, "help:"] if word not in done.stderr] == [], done.stderr


def test_libraries_of_wheels_serve_without_a_toolkit(tmp_path):
    """A driver for CUDA 12 rules out the cuBLAS 13 that the other tests find."""

    def cublas(driver=12080, **settings):
        said = run(
            *with_settings(settings | {"SIMULATED_GPU_DRIVER": driver}, MLOWER, "doctor")
        ).stdout
        return said.partition("\ncuBLAS: ")[2].partition("\n")[0]

    venv = tmp_path / "a [venv]"
    if "is missing" not in cublas(VIRTUAL_ENV=venv):
        pytest.skip("this machine has cuBLAS 12")
    library = venv / "lib/python3.12/site-packages/nvidia/cublas/lib/libcublas.so.12"
    library.parent.mkdir(parents=True)
    shutil.copy(cublas(driver=13000), library)
    assert cublas(VIRTUAL_ENV=venv) == str(library)
    assert "is missing" in cublas(VIRTUAL_ENV=venv, MLOWER_CUDA_LIBRARIES=tmp_path)


def test_no_driver(digits):
    bare = {"LD_LIBRARY_PATH": ""}
    if "driver: for CUDA" in attempt(*with_settings(bare, MLOWER, "doctor")).stdout:
        pytest.skip("this machine has a driver")
    done = attempt(*with_settings(bare, digits.binary, "train", *digits.files))
    assert done.returncode == 1 and "libcuda.so.1" in done.stderr and "help:" in done.stderr


@pytest.mark.parametrize(
    "call",
    [
        "cuDeviceGetCount",
        "cuDevicePrimaryCtxRetain",
        "cuStreamCreate",
        "cuEventCreate",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuMemAlloc_v2",
        "cuMemHostAlloc",
        "cuMemcpyHtoDAsync_v2",
        "cuLaunchKernel",
        "cuGraphLaunch",
        "cuEventSynchronize",
        "cublasCreate_v2",
        "cublasGemmEx",
        "cublasLtCreate",
    ],
)
def test_failed_call_is_named(digits, call, tmp_path):
    train = ["train", *digits.files, "--steps", 3, "--save", tmp_path / "saved.safetensors"]
    done = attempt(*with_settings({"SIMULATED_GPU_FAIL": call}, digits.binary, *train))
    assert (done.returncode, list(tmp_path.iterdir())) == (1, []), done.stderr
    assert f"{call.removesuffix('_v2')} failed" in done.stderr


def test_late_fault_names_its_own_step(digits, tmp_path):
    data = {
        name: tensor.repeat(4, *[1] * (tensor.dim() - 1)) for name, tensor in digits.data.items()
    }
    data["label"][torch.tensor([20, 26])] = torch.tensor([4321, 8765])
    save_file(data, tmp_path / "data.safetensors")
    done = attempt(digits.binary, "train", "--data", tmp_path / "data.safetensors")
    assert done.returncode == 1 and "4321" in done.stderr and "step 4" in done.stderr


def test_doctor_lists_the_gpus():
    report = run(MLOWER, "doctor").stdout
    assert "GPU cuda:3" in report and "sm_90" in report and "libcublas.so.13" in report
