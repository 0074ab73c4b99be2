"""The CPU back end against an interpreter of the kernel form (tests/kernels)."""

import os
import platform
import subprocess

import pytest
from needs import CHECKER, needs_checker

pytestmark = needs_checker

# A processor, and a vector width in bytes that overrides its own.
TARGETS = [("native", 16), ("native", 32), ("native", 64)]
if platform.machine() == "x86_64":
    TARGETS += [("x86-64-v2", 0), ("x86-64", 0)]


def check(cpu, vector_bytes, *words):
    environment = {**os.environ, "MLOWER_VECTOR_BYTES": str(vector_bytes)}
    command = [CHECKER, cpu, *map(str, words)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("cpu", "vector_bytes"), TARGETS)
def test_operations_are_within_a_few_ulp(cpu, vector_bytes):
    check(cpu, vector_bytes, "operations")


@pytest.mark.parametrize(("seed", "target"), list(enumerate(TARGETS)))
def test_random_kernels_match_the_interpreter(seed, target):
    check(*target, "random", seed, 200)
