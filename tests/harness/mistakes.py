"""A small description with parts to replace, and the mistakes that the compiler must flag in it."""

from reference import load
from support import MODELS


def model(*forward, layers=None, module=None, **document):
    """Two linear layers, [8, 4] to [8, 3], with the given parts replaced."""
    body = {
        "layers": {
            "first": {"type": "Linear", "in_features": 4, "out_features": 6},
            "second": {"type": "Linear", "in_features": 6, "out_features": 3},
            **(layers or {}),
        },
        "inputs": ["x"],
        "forward": list(forward) or ["return self.second(self.first(x).relu())"],
        **(module or {}),
    }
    return {
        "mlower": 1,
        "device": "cuda",
        "modules": {"Net": body},
        "model": {"type": "Net"},
        "inputs": {"x": {"shape": [8, 4]}},
        "outputs": ["out"],
        "targets": {"y": {"shape": [8], "dtype": "int64"}},
        "loss": "F.cross_entropy(out, y)",
        "optimizers": [{"type": "Adam", "lr": 0.01}],
        **document,
    }


def between(*lines, **parts):
    """`lines` stand between the two layers, and work on `h`."""
    return model("h = self.first(x)", *lines, "return self.second(h)", **parts)


def two(first, second):
    return model(optimizers=[
        {"name": "body", "type": "AdamW", "params": ["first.*"], **first},
        {"name": "head", "type": "AdamW", "params": ["second.*"], **second},
    ])  # fmt: skip


def second_on(device):
    return {"second": {"type": "Linear", "in_features": 6, "out_features": 3, "device": device}}


GROUPS = [{"params": ["first.*"], "fused": True}, {"params": ["second.*"], "foreach": True}]
SCRATCH = {"parameters": {"scratch": "torch.zeros(8, 6)"}}

# name: (description, the diagnostic, text on a line that it points to, words that it must hold)
FLAGGED = {
    "fused_beside_default": (two({"fused": True}, {}), "error[mixed-optimizer-groups]", '"fused"', ["body", "head", "foreach"]),
    "fused_beside_foreach": (two({"foreach": True}, {"fused": True}), "error[mixed-optimizer-groups]", '"foreach"', ["body", "head"]),
    "fused_beside_not_fused": (two({"fused": True}, {"fused": False}), "error[mixed-optimizer-groups]", '"fused": false', ["head"]),
    "mixed_in_one_optimizer": (model(optimizers=[{"type": "Adam", "groups": GROUPS}], device="cpu"), "error[mixed-optimizer-groups]", '"foreach"', ["fused"]),
    "both_flags": (model(optimizers=[{"type": "Adam", "fused": True, "foreach": True}]), "error[mixed-optimizer-groups]", '"foreach"', ["fused"]),
    "in_two_groups": (two({"params": ["*"]}, {}), "error[parameter-in-two-groups]", '"second.*"', ["second.weight", "body", "head"]),
    "pattern_misses": (two({}, {"params": ["second.*", "secnd.bias"]}), "error[pattern-matches-nothing]", "secnd.bias", ["second.bias"]),
    "in_no_group": (model(optimizers=[{"type": "SGD", "params": ["first.*"]}]), "error[parameter-in-no-group]", '"second": {', ["second.weight", "requires_grad"]),
    "pinned_factory": (between("noise = torch.randn(8, 6, device='cpu')", "h = h + noise"), "error[device-conflict]", "torch.randn", ["noise", "cuda:0", "cpu", ".to("]),
    "pin_far_away": (between("a = torch.ones(6).cpu()", "b = a * 2", "c = torch.cat([b[3:], b[:3]])", "h = h * c"), "error[device-conflict]", "torch.ones", ["h = h * c"]),
    "old_constructor": (between("h = torch.DoubleTensor(h).float()"), "error[device-conflict]", "DoubleTensor", [".double()"]),
    "pinned_layer": (model(layers=second_on("cpu")), "error[device-conflict]", '"device": "cpu"', ["second.weight"]),
    "two_gpus": (model(layers=second_on("cuda:1")), "error[device-conflict]", '"cuda:1"', ["cuda:0", "cuda:1"]),
    "pinned_input": (model(inputs={"x": {"shape": [8, 4], "device": "cpu"}}), "error[device-conflict]", '"device": "cpu"', ["first.weight"]),
    "parameter_as_scratch": (between("self.scratch[:, :] = h", "h = self.scratch", module=SCRATCH), "error[parameter-write]", "self.scratch[:, :]", ["torch.empty"]),
    "parameter_made_in_forward": (between("h = nn.Parameter(h)"), "error[parameter-in-forward]", "nn.Parameter", ["parameters"]),
    "wrong_width": (between("h = h[:, :5]"), "error[shape-mismatch]", "self.second(h)", ["second", "[8, 5]"]),
    "wrong_view": (between("h = h.view(7, -1)"), "error[shape-mismatch]", "h.view", ["[8, 6]"]),
    "wrong_dtype": (between("h = h.double()"), "error[dtype-mismatch]", "self.second(h)", ["float64", "float32"]),
    "loop_on_data": (between("while (h > 1).any():", "    h = h / 2"), "error[data-dependent]", ".any()", ["turns"]),
    "rank_from_data": (between("h = h + h[h > 0].squeeze().sum()"), "error[data-dependent]", "squeeze()", ["rank"]),
    "misspelt_layer": (model("return self.secnod(self.first(x))"), "error[unknown-name]", "secnod", ["second"]),
    "misspelt_function": (between("h = F.rleu(h)"), "error[unknown-name]", "rleu", ["relu"]),
    "misspelt_key": (model(optimizers=[{"type": "Adam", "weight_decy": 0.1}]), "error[unknown-key]", "weight_decy", ["weight_decay"]),
    "open_bracket": (model("return self.second(self.first(x)"), "error[syntax]", "return self.second", ["("]),
    "endless_loop": (between("for i in range(10 ** 12):", "    h = h + i"), "error[limit]", "range(10", []),
    "holds_itself": (model(layers={"inner": {"type": "Net"}}), "error[limit]", '"type": "Net"', ["Net"]),
    "buffer_tied_to_parameter": (model(module={"buffers": {"mean": "torch.zeros(6)"}, "tie": {"mean": "first.bias"}}), "error[bad-value]", '"mean": "first.bias"', ["buffer", "parameter"]),
    "dampened_schedule": (model(optimizers=[{"type": "SGD", "momentum": "0.5 + step / 1e4", "dampening": 0.1}]), "error[unsupported]", '"dampening"', ["momentum"]),
    "later_format": (model(mlower=2), "error[unsupported]", '"mlower"', ["2"]),
    "detached": (between("h = h.detach()"), "warning[no-gradient]", "h.detach()", ["first.weight"]),
    "nothing_trains": (model(loss="F.cross_entropy(out.detach(), y)"), "error[no-gradient]", "out.detach()", []),
    "column_against_row": (model(loss="F.mse_loss(out[:, :1], y.float())"), "error[loss-broadcast]", "F.mse_loss", ["[8, 1]", "[8]"]),
    "softmax_twice": (model("p = self.second(self.first(x)).softmax(1)", "return p.view(8, 3)"), "warning[loss-input]", ".softmax(1)", ["cross_entropy"]),
    "probabilities_into_nll": (model(loss="F.nll_loss(out.softmax(1), y)"), "warning[loss-input]", "F.nll_loss", ["log_softmax"]),
}  # fmt: skip

SILENT = {
    "plain": model(),
    "all_fused": two({"fused": True}, {"fused": True}),
    "foreach_beside_default": two({"foreach": True}, {}),
    "overlap_in_one_group": model(optimizers=[{"type": "Adam", "params": ["*", "first.*"]}]),
    "host_scalar": between("h = h * torch.tensor(2.0, device='cpu')"),
    "explicit_copy": between("h = h.to('cuda:1')", layers=second_on("cuda:1")),
    "log_softmax_first": model(loss="F.cross_entropy(out.log_softmax(1), y)"),
    "softmax_inside": between("h = h.softmax(1)"),
    **{path.stem: load(path) | {"device": "cuda"} for path in MODELS.glob("*.json")},
}
