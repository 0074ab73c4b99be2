"""The verifier of schedules, on faults that are planted; and a target that is changed."""

import pytest
from support import MLOWER, attempt

pytestmark = pytest.mark.quick

# Three launches: two matmuls in a chain, then the store that must follow their reads of `w`.
PROGRAM = """
program "p" stage=lowered home=cpu
global "w" : f32[64,64]
entry train {
  %x = input "x" : f32[64,64]
  %w = load "w" : f32[64,64]
  %h = matmul %x, %w inner=1 : f32[64,64]
  %y = matmul %h, %w inner=1 : f32[64,64]
  %zero = constant 0.0 : f32[64,64]
  output "y" %y
  store "w" %zero
}
"""

FAULTS = {
    "drop-first": "reads a temporary that nothing has written",
    "swap-last": "has passed a launch that it depends on",
    "one-wave": "depends on another launch of its wave",
    "one-offset": "uses the room of a temporary that is still live",
    "shift": "does not fit its buffers",
}


def lower(change, folder):
    (folder / "p.ir").write_text(PROGRAM)
    return attempt(MLOWER.parent / "plant_fault", folder / "p.ir", change)


@pytest.mark.parametrize("change", FAULTS)
def test_a_planted_fault_is_an_internal_error(change, tmp_path):
    done = lower(change, tmp_path)
    assert done.returncode == 1
    assert "error[internal]" in done.stderr
    assert FAULTS[change] in done.stderr


def test_the_target_alone_gives_the_cpu_bf16_matmuls(tmp_path):
    plain, changed = lower("nothing", tmp_path), lower("bf16-cpu", tmp_path)
    assert (plain.returncode, changed.returncode) == (0, 0), plain.stderr + changed.stderr
    matmuls = [line for line in changed.stdout.splitlines() if line.startswith("kernel matmul")]
    assert matmuls
    assert all("p0: bf16, p1: bf16" in line for line in matmuls)
    assert "bf16" not in plain.stdout
