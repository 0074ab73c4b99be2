"""A call of a library that fails changes nothing, and a cache is not copied for that."""

import re

import mlower
import pytest
import torch
from binaries import description
from support import DEVICE, MLOWER, run, write

INPUTS = {"x": {"shape": ["length", 4]}, "ids": {"shape": ["length"], "dtype": "int64"}}
APPEND = [
    "n = int(self.position)",
    "assert n >= 0 and n + length <= 4096",
    "self.position += length",
]
LOOK_UP = "x = x + torch.arange(12.0).view(3, 4)[ids]"
LOOK_UP_LATE = "x = x + torch.arange(12.0).view(3, 4)[ids + (self.keys[0, 0] > 99).long()]"
IN_PLACE = {
    "slice": [*APPEND, LOOK_UP, "self.keys[n : n + length] = x"],
    "write_first": [*APPEND, "self.keys[n : n + length] = x", LOOK_UP],
    "index": ["self.keys[ids + 4093] = x"],
    "add": ["self.keys.index_add_(0, ids, x)", LOOK_UP],
    "late_check": [
        "self.keys[:length] = x",
        "self.keys.view(-1, 2)[1:3] += 1",
        "self.keys.index_add_(0, ids, x)",
        LOOK_UP_LATE,
        "self.keys[9] = x[0]",
    ],
    "condition": ["if ids.sum() > 1:", "    self.keys[:length] += x", LOOK_UP_LATE],
    "assertion": ["self.keys[:length] += x", "assert self.keys[0, 0] + 99 * ids.max() < 250"],
    "later_size": [
        "self.keys[:length] += x",
        "n = int(ids.max())",
        "assert n >= 0 and n < 3",
        "self.keys[n] += 1",
    ],
}
WHOLE = {
    "replaced": ["self.keys = self.keys.roll(1, 0) + x[0]", "self.calls += 1", LOOK_UP],
    "size_from_write": [
        "self.keys[:length] += x",
        "n = int(ids.max() + (self.keys[0, 0] > 99).long())",
        "assert n >= 0 and n < 3",
    ],
}
BODIES = IN_PLACE | WHOLE
STATE = {"keys": "torch.zeros(4096, 4)", "position": "torch.zeros([], dtype=torch.int64)"}
DOC = description(
    {"x": {"shape": [1]}},
    ["return self.keys + x, self.position + 0, self.calls + 0"],
    {"state": STATE, "buffers": {"calls": "torch.zeros([])"}},
    outputs=["keys", "position", "calls"],
    consts={"length": 2},
    sizes={"length": {"max": 8}},
    entries={k: {"inputs": INPUTS, "body": [*body, "return x * 1"]} for k, body in BODIES.items()},
)


class Eager:
    def __init__(self, contents):
        vars(self).update({name: each.clone() for name, each in contents.items()})

    def run(self, name, x, ids):
        names = {"torch": torch, "self": self, "x": x, "ids": ids, "length": len(x)}
        exec("\n".join(BODIES[name]), names)  # noqa: S102
        return names["x"]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with mlower.load(write(DOC, tmp_path_factory.mktemp("failing")), device=DEVICE) as handle:
        yield handle


@pytest.mark.numeric
@pytest.mark.parametrize("name", BODIES)
def test_a_failed_call_changes_nothing(net, name):
    net.reset()
    eager = Eager(net(torch.zeros(1)))
    for ids in ([0, 2], [1, 7, 1], [2], [5], [2, 0, 1]):
        x, ids = torch.rand(len(ids), 4), torch.tensor(ids)
        if ids.max() < 3:
            torch.testing.assert_close(net.run(name, x=x, ids=ids), eager.run(name, x, ids))
        else:
            with pytest.raises(mlower.Error, match="range|assert"):
                net.run(name, x=x, ids=ids)
        torch.testing.assert_close(net(torch.zeros(1)), vars(eager))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_cache_is_not_copied(device, tmp_path):
    dump = run(MLOWER, "dump", write(DOC, tmp_path), "--emit", "shared", "--device", device).stdout
    entries = re.findall(r'entry infer "(\w+)" {(.*?)\n}', dump, flags=re.DOTALL)
    copying = [name for name, text in entries if re.search(rf"buffer .* bytes={4096 * 16} ", text)]
    assert sorted(copying) == sorted(WHOLE)
