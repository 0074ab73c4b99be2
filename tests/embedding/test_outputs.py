"""A library's large outputs are made in the caller's memory, unless that is shared."""

import mlower
import numpy as np
import pytest
from binaries import description
from mlower.compiler import build_library
from mlower.library import Library
from support import write

pytestmark = pytest.mark.handle

SIDE = 64
DOC = description(
    {"x": {"shape": [SIDE, SIDE]}},
    ["y = x + 1", "assert y.sum() > 0", "return x.T * 2, y, y, x[x > 9]"],
    outputs=["turned", "y", "again", "chosen"],
)
X = np.arange(SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE)
EXPECTED = [X.T * 2, X + 1, X + 1, X[X > 9]]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = write(DOC, tmp_path_factory.mktemp("outputs"))
    return Library(build_library(path, {}).manifest, threads=2, seed=0)


# For the input and then each output: which array holds it, or None for NULL.
@pytest.mark.parametrize(
    "places",
    [(0, 1, 2, 3, 4), (0, 0, 2, 3, 4), (0, 1, 2, None, 0), (0, None, None, 3, None)],
    ids=str,
)
def test_outputs_wherever_they_are_asked_for(library, places):
    arrays = [X.flatten(), *np.full((4, X.size), np.nan, np.float32)]
    library.call("infer", *(None if i is None else arrays[i].ctypes.data for i in places))
    for i, expected in zip(places[1:], EXPECTED, strict=True):
        if i is not None:
            np.testing.assert_array_equal(arrays[i][: expected.size], expected.flatten())


@pytest.mark.parametrize("shared", range(len(EXPECTED)))
def test_a_failure_keeps_an_input_that_an_output_shares(library, shared):
    x, outputs = -X, list(np.zeros((len(EXPECTED), X.size), np.float32))
    outputs[shared] = x
    with pytest.raises(mlower.Error, match="assert"):
        library.call("infer", *(array.ctypes.data for array in [x, *outputs]))
    np.testing.assert_array_equal(x, -X)
