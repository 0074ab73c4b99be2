"""What a test needs of the build. `scripts/test` builds all of it, so there nothing is skipped."""

import os
import platform
import shutil

import pytest
from support import ARM, EMULATOR, MLOWER

CHECKER = MLOWER.parent / "check_kernels"


def needs(is_there, what):
    """A mark that skips the test for want of this; or lets it run and fail, if nothing may lack."""
    may_lack = "MLOWER_FULL_BUILD" not in os.environ
    return pytest.mark.skipif(may_lack and not is_there, reason=f"needs {what}")


needs_checker = needs(CHECKER.exists(), "the test programs")
needs_arm = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="builds for Arm on x86-64"),
    needs(shutil.which(f"{ARM}-gcc") and shutil.which(EMULATOR[0]), "a compiler for Arm, and QEMU"),
]
