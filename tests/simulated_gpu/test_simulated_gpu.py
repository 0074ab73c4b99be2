"""The simulated GPU computes what hardware would, and reports each fault that is planted for it."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from client import compile_cuda
from needs import needs
from planted_faults import FAULTS
from sound_programs import SOUND

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
BUILD = Path(os.environ.get("MLOWER_BUILD", ROOT / "build"))
NVRTC_FOLDERS = {
    "toolkit": Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "lib64",
    "wheel": Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "lib",
}
NVRTCS = {
    k: v / "libnvrtc.so.13" for k, v in NVRTC_FOLDERS.items() if (v / "libnvrtc.so.13").exists()
}

pytestmark = needs(NVRTCS and (BUILD / "simulated_gpu").exists(), "NVRTC and NVIDIA's headers")


def simulate(script, *arguments, **settings):
    command = [ROOT / "scripts" / "with-simulated-gpu", sys.executable, "-BS", HERE / script]
    environment = os.environ | {f"SIMULATED_GPU_{k.upper()}": str(v) for k, v in settings.items()}
    return subprocess.run(
        [*command, *arguments], env=environment, capture_output=True, text=True, check=False
    )


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("images"), (HERE / "kernels.cu").read_text()
    nvrtc = next(iter(NVRTCS.values()))
    for name, options in {
        "cubin": ["sm_90", "-lineinfo"],
        "bare_cubin": ["sm_90"],
        "ptx": ["compute_80", "-lineinfo"],
    }.items():
        (folder / name).write_bytes(compile_cuda(nvrtc, source, *options))
    return folder


@pytest.mark.parametrize("nvrtc", NVRTCS)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100", "compute_80"])
def test_arithmetic_and_libm_match_the_host(nvrtc, architecture):
    done = simulate("numerics.py", NVRTCS[nvrtc], architecture, arch=architecture.split("_")[1])
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("image", ["cubin", "ptx"])
@pytest.mark.parametrize("name", SOUND)
def test_sound_program_passes(name, image, images):
    done = simulate("scenarios.py", name, images / image)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_is_reported(name, images):
    done = simulate("scenarios.py", name, images / "cubin")
    assert done.returncode == 86, done.stderr
    for words in FAULTS[name][1]:
        assert words in done.stderr


def test_cubin_needs_line_information(images):
    assert "-lineinfo" in simulate("scenarios.py", "graph_replays", images / "bare_cubin").stderr


@pytest.mark.parametrize(
    ("settings", "image", "error"),
    [
        ({"devices": 0}, "cubin", "('cuInit', 100)"),
        ({"devices": 3}, "cubin", "('cuDevicePrimaryCtxRetain', 101)"),
        ({"memory": 255}, "cubin", "('cuMemAlloc_v2', 2)"),
        ({"arch": 100}, "cubin", "('cuModuleLoadData', 209)"),
        ({"arch": 75}, "ptx", "('cuModuleLoadData', 209)"),
        ({"driver": 12080}, "cubin", "('cuModuleLoadData', 200)"),
        ({"driver": 12080}, "ptx", "('cuModuleLoadData', 222)"),
        ({"fail": "cuEventRecord"}, "cubin", "('cuEventRecord', 999)"),
        ({"devices": "many"}, "cubin", "SIMULATED_GPU_DEVICES is `many`"),
    ],
)
def test_setting_gives_its_error(settings, image, error, images):
    assert (
        error in simulate("scenarios.py", "events_order_devices", images / image, **settings).stderr
    )


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        (
            "graph_replays",
            {"launches": 1, "graphs": 1, "graph_launches": 3, "kernels_run": 7, "waits": 5,
             "waits_on_latest": 1, "allocations": 1, "allocated_bytes": 256,
             "unfreed_allocations": 1, "copies": 2, "bytes_to_device": 256, "bytes_to_host": 128},
        ),
        ("multiply_has_nvidias_layouts", {"mma_bf16": 1, "mma_tf32": 1}),
        ("events_order_devices", {"bytes_through_host": 256, "bytes_on_device": 0}),
        (
            "matmuls_round_their_inputs",
            {"matmuls": 2, "matmuls_tf32": 1, "matmuls_bf16": 1, "matmul_flops": 16},
        ),
    ],
)  # fmt: skip
def test_counters(name, wanted, images, tmp_path):
    simulate("scenarios.py", name, images / "cubin", counters=tmp_path / "counters.json")
    counters = json.loads((tmp_path / "counters.json").read_text())
    assert {key: counters[key] for key in wanted} == wanted


def test_sectors_and_bank_conflicts(images, tmp_path):
    simulate("scenarios.py", "strided_accesses", images / "cubin", traffic=tmp_path / "traffic")
    traffic = json.loads((tmp_path / "traffic").read_text())
    # Used bytes, sector bytes, shared requests, conflicts. Every 8 rows meet in pairs in the banks.
    assert list(traffic["copy_bytes"].values()) == [128, 512, 0, 0]
    assert list(traffic["load_matrices"].values()) == [1520, 1536, 4, 10]


@pytest.mark.skipif(not (BUILD / "simulated_gpu" / "libnccl.so.2").exists(), reason="needs nccl.h")
@pytest.mark.parametrize(
    ("scenario", "status", "words"),
    [
        ("sound", 0, ""),
        ("one_gpu", 1, "('ncclCommInitRank', 5)"),
        ("counts", 86, "the ranks differ in the count"),
        ("one_captures", 86, "one rank captured it, and another did not"),
        ("broken_link", 86, "would never end"),
        ("unwritten", 86, "ncclAllReduce: uninitialized read"),
    ],
)
def test_two_ranks(scenario, status, words):
    done = simulate("ranks.py", scenario)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
