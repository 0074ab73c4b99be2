"""`dump` of one entry point, by modules, and of a device conflict."""

import re

from binaries import description, refused
from support import MLOWER, MODELS, run, write


def edges(picture, having=""):
    """Each as the first lines of its two boxes."""
    labels = dict(re.findall(r'(b\d+) \[label="(.*?)\\n', picture.split("->")[0]))
    return {(labels[a], labels[b]) for a, b in re.findall(rf"(b\d+) -> (b\d+).*{having}", picture)}


def test_one_entry_point():
    dump = [MLOWER, "dump", MODELS / "digits.json", "--entry"]
    text = run(*dump, "infer").stdout
    assert re.findall(r"^entry (\w+)", text, re.MULTILINE) == ["infer"]
    assert all(text.count(kernel) > 1 for kernel in re.findall(r"\w+_k\d+", text))
    refused(["no entry point `trian`", "`train`"], *dump, "trian")


def test_modules_down_to_a_depth():
    dump = [MLOWER, "dump", MODELS / "gpt.json", "--format", "dot", "--depth"]
    assert edges(run(*dump, 2).stdout) >= {("blocks.0", "blocks.1"), ("head", "logits")}
    assert ("blocks", "norm") in edges(run(*dump, 1).stdout)
    assert ("blocks.0.ln1", "blocks.0.qkv") in edges(run(*dump, 3).stdout)
    refused(["--depth"], *dump, 0, status=2)


def test_the_chains_of_a_conflict_are_red(tmp_path):
    forward = ["a = torch.ones(2).cpu()", "b = a * 2", "h = self.fc(x)", "h = h * b", "return -h"]
    layers = {"fc": {"type": "Linear", "in_features": 2, "out_features": 2}}
    model = description({"x": {"shape": [2]}}, forward, {"layers": layers}, device="cuda")
    done = refused(["device-conflict"], MLOWER, "dump", write(model, tmp_path), "--format", "dot")
    assert edges(done.stdout, "color=red") == {
        (forward[0], forward[1]),
        (forward[1], forward[3]),
        ("fc.weight", "fc"),
        ("fc", forward[3]),
    }
