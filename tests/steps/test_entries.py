"""Several entry points over one model: from a binary, and from C."""

import json

import pytest
import torch
from libraries import SYSTEM, library
from safetensors.torch import load_file, save_file
from support import Case, agree, attempt, run
from written_steps import NORM, mlp

pytestmark = pytest.mark.numeric

# fmt: off
CODER = {
    "mlower": 1,
    "name": "coder",
    "consts": {"rows": 4},
    "sizes": {"rows": [1]},
    "modules": {"Coder": {
        "layers": {"encoder": mlp(5, 7, 2, middle=(NORM, "Tanh")), "decoder": mlp(2, 9, 5)},
        "state": {"memory": "torch.zeros(2)"},
        "methods": {"decode": {"inputs": ["z", "gain=1.0"],
                               "body": ["return self.decoder(z + self.memory) * gain"]}},
        "inputs": ["x"],
        "forward": ["return self.decode(self.encoder(x))"]}},
    "model": {"type": "Coder"},
    "inputs": {"x": {"shape": [8, 5]}},
    "entries": {
        "remember": {"inputs": {"x": {"shape": [3, 5]}},
                     "body": ["self.memory += self.encoder(x).mean(0)"]},
        "decode": {"inputs": {"z": {"shape": ["rows", 2]}, "gain": {"shape": ["rows", 1]}},
                   "outputs": ["image", "size"],
                   "body": ["image = self.decode(**{'z': z, 'gain': gain})",
                            "return image, image.norm(dim=1)"]}},
}
# fmt: on
CALLER = """
#include <stdio.h>
#include "coder.h"
int main(int count, char **words) {
    float x[CODER_REMEMBER_X_LENGTH], z[CODER_DECODE_Z_LENGTH], image[CODER_DECODE_IMAGE_LENGTH];
    float gain[] = {3, 3, 3, 3};
    for (int i = 0; i < 15; i++) x[i] = z[i % 8] = 0.5f;
    coder_model *model;
    if (count != 2 || coder_create(&model, NULL) || coder_load_weights(model, words[1])) return 1;
    if (coder_run_remember(model, x) || coder_run_remember(model, x)) return 2;
    if (coder_run_decode(model, gain, z, image, NULL)) return 3;
    for (int i = 0; i < CODER_DECODE_IMAGE_LENGTH; i++) printf("%.9g ", image[i]);
    coder_destroy(model);
}
"""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(CODER, tmp_path_factory.mktemp("coder"))


def test_a_binary_runs_an_entry_at_each_size(case):
    inputs, out = {"z": torch.randn(5, 2), "gain": torch.randn(5, 1)}, case.folder / "out"
    save_file(inputs, case.folder / "z")
    files = ["--weights", case.weights_file, "--data", case.folder / "z", "--out", out]
    assert run(case.binary, "infer", "--entry", "decode", *files).stderr == ""

    @torch.no_grad()
    def job(reference):
        reference.model.eval()
        dtype = torch.get_default_dtype()
        return reference.run("decode", {name: x.to(dtype) for name, x in inputs.items()})

    got, (exact, single) = load_file(out), case.references(CODER, job)
    assert sorted(got) == ["image", "size"]
    for name in got:
        agree(name, got[name], exact[name], single[name], 2e-5)
    assert "a step" in run(case.binary, "bench", "--entry", "remember", "--steps", 2).stdout


def test_a_binary_lists_its_entries(case):
    entries = json.loads(run(case.binary, "info", "--json").stdout)["entries"]
    names = {e["name"]: [port["name"] for port in e["inputs"] + e["outputs"]] for e in entries}
    assert names == {"decode": ["gain", "z", "image", "size"], "remember": ["x"]}
    files = [*case.files, "--out", case.folder / "out"]
    for name, said in {"decod": "it has `decode`, `remember`", "remember": "no outputs"}.items():
        refused = attempt(case.binary, "infer", "--entry", name, *files)
        assert refused.returncode == 2 and said in refused.stderr


def test_a_librarys_entries_share_their_state(case):
    folder = case.folder
    archive = library(folder / "model.json", folder / "libcoder.a")
    (folder / "app.c").write_text(CALLER)
    run("cc", folder / "app.c", archive, *SYSTEM, "-o", folder / "app")
    printed = run(folder / "app", case.weights_file).stdout

    @torch.no_grad()
    def job(reference):
        reference.model.eval()
        for _ in range(2):
            reference.run("remember", {"x": torch.full((3, 5), 0.5)})
        inputs = {"z": torch.full((4, 2), 0.5), "gain": torch.full((4, 1), 3.0)}
        return reference.run("decode", inputs)["image"].flatten()

    got = torch.tensor([float(word) for word in printed.split()])
    agree("image", got, *case.references(CODER, job), 2e-5)
