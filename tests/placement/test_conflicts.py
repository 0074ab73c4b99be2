"""Conflicts of devices and optimizer groups: how many are told, and that their edits work."""

import json
import re
import subprocess

import pytest
from mistakes import FLAGGED, between, model, second_on, two
from support import MLOWER, ROOT, attempt, write

pytestmark = pytest.mark.quick

MISTAKES = ROOT / "examples" / "mistakes"
PINNED = "pinned = torch.ones(6, device='cpu')"
LINEAR = {"type": "Linear", "in_features": 6, "out_features": 6}


def diagnostics(path, *flags):
    return json.loads(attempt(MLOWER, "check", path, "--diagnostics", "json", *flags).stdout)


def with_block(*statements):
    doc = between(PINNED, "h = self.block(h, pinned)", layers={"block": {"type": "Block"}})
    doc["modules"]["Block"] = {"inputs": ["z", "gain"], "forward": list(statements)}
    return doc


EDITED = {
    **{name: FLAGGED[name][0] for name in FLAGGED if re.search("device-conflict|mixed", FLAGGED[name][1])},
    "twice_in_one_call": between(PINNED, "h = torch.addcmul(h, pinned, pinned)"),
    "inside_a_matmul": between(PINNED, "h = h - 2 * pinned"),
    "through_a_slice": between(PINNED, "h = h + pinned[None, :1]"),
    "a_named_view": between("row = torch.ones(6, device='cpu')[None]", "h = h + row"),
    "augmented": between(PINNED, "h += pinned"),
    "written_into": between(PINNED, "h[0] += pinned"),
    "in_a_list": between(PINNED, "h = torch.stack([h[0], pinned]).sum(0) + h"),
    "as_a_keyword": between(PINNED, "weight = pinned", "h = F.layer_norm(h, (6,), weight=weight)"),
    "in_a_loop": between(PINNED, "for i in range(3):", "    h = h * pinned[i:i + 1]"),
    "in_a_module": with_block("scaled = gain.exp()", "return z * scaled"),
    "after_escapes": between('größe = torch.ones(6, device="cpu")', 'h = h.to("cuda") * größe'),
    "a_pinned_target": model(targets={"y": {"shape": [8], "dtype": "int64", "device": "cpu"}}),
    "cast_of_a_sum": between("h = torch.DoubleTensor(h + 1).float()"),
    "both_off_the_home": between("h = h.cpu()", layers=second_on("cuda:1")),
    "neither_fused_nor_foreach": two({"fused": True}, {"foreach": False}),
}  # fmt: skip


@pytest.mark.parametrize("name", EDITED)
def test_the_edit_in_the_help_works(name, tmp_path):
    path = write(EDITED[name], tmp_path)
    path.write_text(json.dumps(EDITED[name], indent=1, ensure_ascii=False))
    (found,) = diagnostics(path)
    lines = path.read_text().splitlines()
    if added := re.match(r"add `(.*?)` to `(.*?)`", found["help"]):
        key = f'"name": "{added[2]}",'
        lines = [line.replace(key, f"{key} {added[1]},") for line in lines]
    else:
        old, new = re.match(r"replace `(.*?)` with `(.*?)`", found["help"]).groups()
        places = [found["line"], *(note["line"] for note in found["notes"])]
        row = next(line - 1 for line in places if old in lines[line - 1])
        lines[row] = lines[row].replace(old, new)
    path.write_text("\n".join(lines))
    assert diagnostics(path) == []


def test_one_pin_gets_one_message(tmp_path):
    doc = between("h = self.middle(h)", layers={"middle": LINEAR | {"device": "cpu"}})
    (found,) = diagnostics(write(doc, tmp_path))
    assert "meet again" in found["notes"][-1]["message"]
    assert found["help"].startswith("drop that `device` key")


def test_independent_pins_get_a_message_each(tmp_path):
    doc = between(PINNED, "h = h + pinned", "h = h * torch.ones(6).cuda(1)")
    assert [d["code"] for d in diagnostics(write(doc, tmp_path))] == ["device-conflict"] * 2


def test_a_chain_leads_through_a_module_call(tmp_path):
    path = write(EDITED["in_a_module"], tmp_path)
    (found,) = diagnostics(path)
    lines = path.read_text().splitlines()
    cited = "".join(lines[note["line"] - 1] for note in found["notes"])
    assert all(text in cited for text in ("self.block(", "gain.exp()", PINNED, "self.first(x)"))


@pytest.mark.parametrize(
    "line",
    [
        "h = h * torch.ones(1, device='cpu')",
        "h = h * h.cpu().sum().expand(6)",
        "h = h + h.cpu().sum()[None]",
        "h = h.clamp(max=h.cpu().mean())",
        "h = torch.logaddexp(h.cpu().mean(), h)",
        "h = h.addcdiv(h, h.cpu().mean())",
        "h = h.lerp(h.cpu().mean(), 0.5)",
        "h = h * F.mse_loss(h.sum(), h.cpu().sum())",
    ],
)
def test_a_host_scalar_joins_only_where_pytorch_lets_it(line, tmp_path):
    assert [d["code"] for d in diagnostics(write(between(line), tmp_path))] == ["device-conflict"]


@pytest.mark.parametrize(
    "line",
    [
        "h = h * h.cpu().sum()",
        "h = h * h.cpu()[0, 0]",
        "h = h + torch.arange(6) * h.cpu().max()",
        "h = torch.where(h > h.cpu().mean(), h, h.cpu().min())",
        "h = torch.lerp(h, h.exp(), h.cpu().mean())",
        "h = h.minimum(h.cpu().mean()).addcmul(h, h.cpu().mean())",
    ],
)
def test_a_host_scalar_joins_in_silence(line, tmp_path):
    assert diagnostics(write(between(line), tmp_path)) == []


def test_each_inserted_copy_gets_a_warning(tmp_path):
    doc = between(
        "h = self.middle(h[:1])",
        "h = h.expand(8, 6)",
        layers={"middle": LINEAR | {"device": "cpu"}},
    )
    found = diagnostics(write(doc, tmp_path), "--transfers", "insert")
    assert [(d["severity"], d["code"]) for d in found] == [("warning", "transfer")] * 2


@pytest.mark.parametrize(
    ("doc", "names"),
    [
        (between("h = (h > 0).float()"), ["first."]),
        (between("h = F.one_hot(h.argmax(1), 6).float()"), ["first."]),
        (model("with torch.no_grad():", "    h = self.first(x).relu()", "return self.second(h)"), ["first."]),
        (model(layers={"spare": LINEAR, "extra": LINEAR}), ["2 more"]),
        (between("h = h.detach() + self.other(torch.ones(6)).detach()", layers={"other": LINEAR}), ["first.", "other."]),
        (between("h = h + (h.round() - h).detach()"), []),
    ],
    ids=["comparison", "argmax", "no_grad", "unused", "two_cuts", "straight_through"],
)  # fmt: skip
def test_one_warning_for_each_cut(doc, names, tmp_path):
    found = diagnostics(write(doc, tmp_path))
    assert [d["code"] for d in found] == ["no-gradient"] * len(names)
    assert all(name in d["message"] for name, d in zip(names, found, strict=True))


@pytest.mark.parametrize("path", sorted(MISTAKES.glob("*.json")), ids=lambda path: path.stem)
def test_example_mistake(path):
    command = [MLOWER, "check", path.name]
    done = subprocess.run(command, cwd=MISTAKES, capture_output=True, text=True, check=False)
    expected = path.with_suffix(".txt")
    assert done.stderr == (expected.read_text() if expected.exists() else "")
    assert done.returncode == expected.exists()
