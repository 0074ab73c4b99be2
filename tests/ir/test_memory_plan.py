"""The memory plan, compared with lifetimes that are read from the dump."""

import re

import pytest
from support import MLOWER, MODELS, run

pytestmark = pytest.mark.quick


def rooms(entry):
    """(device, first byte, end, first wave, last wave) of each temporary."""
    waves, wave = {}, 0
    for line in entry.splitlines():
        word = line.split(maxsplit=1)[0] if line.strip() else ""
        wave += word in ("launch", "output")
        if word in ("launch", "and", "output"):
            for name in re.findall(r"\bt\d+\b", re.sub(r'"[^"]*"', "", line)):
                waves.setdefault(name, []).append(wave)
    found = re.findall(r"buffer (t\d+) (\S+) bytes=(\d+) offset=(\d+)", entry)
    return [
        (device, int(offset), int(offset) + int(size), waves[name][0], waves[name][-1])
        for name, device, size, offset in found
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["gpt", "offload", "resnet", "seq2seq", "step_heads"])
def test_live_buffers_never_overlap(name, device):
    dump = run(MLOWER, "dump", MODELS / f"{name}.json", "--device", device).stdout
    planned = rooms(re.search(r"^entry train \{$(.*?)^\}$", dump, re.MULTILINE | re.DOTALL)[1])
    overlapping = [
        (a, b)
        for i, a in enumerate(planned)
        for b in planned[:i]
        if a[0] == b[0] and a[1] < b[2] and b[1] < a[2] and a[3] <= b[4] and b[3] <= a[4]
    ]
    assert planned and overlapping == []


def moved_bytes(length, folder):
    path = folder / "model.json"
    path.write_text("""{
      "mlower": 1, "consts": {"T": 0},
      "modules": {"Net": {"parameters": {"w": "torch.randn(8, 8)"}, "inputs": ["x"], "forward": [
        "h = torch.zeros(4, T + 1, 8)",
        "for t in range(T):",
        "    h[:, t + 1] = (h[:, t].clone() @ self.w + x[:, t]).tanh() + h[:, t // 2]",
        "    h[0, t] += 1",
        "return h"]}},
      "model": {"type": "Net"}, "inputs": {"x": {"shape": [4, "T", 8]}},
      "loss": "output.square().mean()", "optimizers": [{"type": "SGD"}]}""")
    dump = run(MLOWER, "dump", path, "--set", f"T={length}").stdout
    return sum(map(int, re.findall(r"flops=\d+ bytes=(\d+)", dump)))


def test_slice_writes_and_their_gradients_are_linear(tmp_path):
    assert moved_bytes(400, tmp_path) < 4.5 * moved_bytes(100, tmp_path)
