"""Runs docs/shipping.md, with a tiny random model in place of the pretrained one.

With MLOWER_PRETRAINED=1 it downloads the real one.
"""

import csv
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from libraries import SANITIZE
from safetensors.torch import load_file
from support import MLOWER, ROOT, attempt, run

PAGE = (ROOT / "docs" / "shipping.md").read_text()
SAVED_AS = {
    "python": ["prepare.py", "publish.py"],
    "cmake": ["CMakeLists.txt"],
    "cpp": ["classify.cpp"],
}
WORDS = {1037: "a", 2204: "good", 2919: "bad", 2143: "film", 2338: "book", 2377: "play"}
WORDS |= {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]"}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def save_tiny_model(folder):
    """A folder of this name is found before the hub's model."""
    import transformers

    vocabulary = {WORDS.get(i, f"w{i}"): i for i in range(3000)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"vocab_size": 3000, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.3)
    transformers.DistilBertForMaskedLM(config).save_pretrained(folder)


def run_commands(block):
    """Python runs in this process, which has imported its libraries already."""
    for command in block.replace("\\\n", "").splitlines():
        if script := re.fullmatch(r"python (\S+)", command):
            runpy.run_path(script[1], run_name="__main__")
        else:
            yield run("sh", "-c", command).stdout


def predictions(name):
    with open(name, newline="") as file:
        rows = [(row["logits_0"], row["logits_1"]) for row in csv.DictReader(file)]
    return torch.tensor([[*map(float, row)] for row in rows])


@pytest.mark.large
def test_the_whole_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(MLOWER.parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CXXFLAGS", " ".join(SANITIZE))
    torch.manual_seed(0)
    if "MLOWER_PRETRAINED" not in os.environ:
        save_tiny_model("distilbert/distilbert-base-uncased")
    rows = [
        f"a {w} {n},{int(w == 'good')}\n" for n in ("film", "book", "play") for w in ("good", "bad")
    ]
    Path("train.csv").write_text("text,label\n" + "".join(rows * 4))
    Path("test.csv").write_text("text,label\n" + "".join((rows * 2)[:11]))
    for language, names in SAVED_AS.items():
        for name, text in zip(names, blocks(language), strict=True):
            Path(name).write_text(text)

    printed = [output for block in blocks("sh") for output in run_commands(block)]

    import peft

    base = sys.modules.pop("prepare").make_model().unload()
    model, data = (
        peft.PeftModel.from_pretrained(base, "adapter").eval(),
        load_file("test.safetensors"),
    )
    expected = model(input_ids=data["input_ids"], attention_mask=data["attention_mask"]).logits
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(predictions("predictions.csv"), expected, atol=1e-4, rtol=1e-4)
    assert Path("again.csv").read_text() == Path("predictions.csv").read_text()
    assert [*map(float, printed[-2].split())] == pytest.approx(expected[0].tolist(), abs=1e-3)
    assert Path("installed/include/classifier.h").exists()

    folders = ["--weights", "adapter", "--data", "test.safetensors", "--out", "folders.csv"]
    base = model.unload()
    base.save_pretrained("base")
    run("./classifier", "infer", "--weights", "base", *folders)
    assert Path("folders.csv").read_text() == Path("predictions.csv").read_text()
    config = Path("adapter/adapter_config.json")
    config.write_text(config.read_text().replace('"lora_alpha": 8', '"lora_alpha": 16'))
    assert "lora_alpha=16" in attempt("./classifier", "infer", "--weights", "base", *folders).stderr
