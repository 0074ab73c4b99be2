"""What a test needs of the build. `scripts/test` builds all of it, so there nothing is skipped."""

import os

import pytest
from support import MLOWER

CHECKER = MLOWER.parent / "check_kernels"


def needs(is_there, what):
    """A mark that skips the test for want of this; or lets it run and fail, if nothing may lack."""
    may_lack = "MLOWER_FULL_BUILD" not in os.environ
    return pytest.mark.skipif(may_lack and not is_there, reason=f"needs {what}")


needs_checker = needs(CHECKER.exists(), "the test programs")
