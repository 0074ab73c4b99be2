"""Each folder includes only from those that it is meant to know."""

import re

import pytest
from support import ROOT

pytestmark = pytest.mark.quick

MAY_INCLUDE = {
    "ir": (),
    "frontend": ("ir/",),
    "passes": ("ir/",),
    "codegen": ("ir/", "runtime/abi.h", "runtime/cuda/nvidia.h"),
    "runtime": (),
    "cli": ("ir/", "frontend/", "passes/", "codegen/", "runtime/abi.h", "runtime/library.h"),
}


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes(folder):
    includes = [
        (str(path.relative_to(ROOT)), header)
        for path in sorted((ROOT / folder).rglob("*.[ch]"))
        for header in re.findall(r'^\s*#\s*include "(.*)"', path.read_text(), re.MULTILINE)
    ]
    allowed = (f"{folder}/", *MAY_INCLUDE[folder])
    assert includes
    assert [(path, header) for path, header in includes if not header.startswith(allowed)] == []
