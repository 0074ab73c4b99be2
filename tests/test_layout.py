"""Each folder includes only from those that it is meant to know."""

import re

import pytest
from support import ROOT

pytestmark = pytest.mark.quick

MAY_INCLUDE = {
    "ir": (),
    "frontend": ("ir/",),
    "passes": ("ir/",),
    "codegen": (
        "ir/",
        "runtime/abi.h",
        "runtime/cpus.h",
        "runtime/library.def",
        "runtime/machine.h",
        "runtime/cuda/nvidia.h",
    ),
    "runtime": (),
    "cli": (
        "ir/",
        "frontend/",
        "passes/",
        "codegen/",
        "runtime/abi.h",
        "runtime/embed.h",
        "runtime/files/output.h",
    ),
}

# From the bottom up. The headers that lie loose in frontend/ are below them all.
FRONTEND_LAYERS = ("rows", "syntax", "tensor", "evaluator", "description")


def includes_of(folder):
    return [
        (str(path.relative_to(ROOT)), header)
        for path in sorted((ROOT / folder).rglob("*.[ch]"))
        for header in re.findall(r'^\s*#\s*include "(.*)"', path.read_text(), re.MULTILINE)
    ]


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes(folder):
    includes = includes_of(folder)
    allowed = (f"{folder}/", *MAY_INCLUDE[folder])
    assert includes
    assert [(path, header) for path, header in includes if not header.startswith(allowed)] == []


@pytest.mark.parametrize("layer", (*FRONTEND_LAYERS, "ops"))
def test_the_frontend_includes_downwards(layer):
    start = FRONTEND_LAYERS.index(layer) + 1 if layer in FRONTEND_LAYERS else 0
    above = tuple(f"frontend/{name}/" for name in FRONTEND_LAYERS[start:])
    includes = includes_of(f"frontend/{layer}")
    assert includes
    assert [(path, header) for path, header in includes if header.startswith(above)] == []


def test_the_frontends_shared_headers_include_no_layer():
    layers = tuple(f"frontend/{name}/" for name in FRONTEND_LAYERS)
    shared = [pair for pair in includes_of("frontend") if re.fullmatch(r"frontend/\w+\.h", pair[0])]
    assert shared
    assert [(path, header) for path, header in shared if header.startswith(layers)] == []
