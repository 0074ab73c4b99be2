"""Small descriptions that have a `train_step`."""

NORM = {"type": "BatchNorm1d", "num_features": 7}
FIT = "loss = F.mse_loss(self(x), y)"


def mlp(*widths, middle=("Tanh",), **keys):
    layers = []
    for fan_in, fan_out in zip(widths, widths[1:], strict=False):
        layers.append({"type": "Linear", "in_features": fan_in, "out_features": fan_out})
        layers += [{"type": m} if isinstance(m, str) else m for m in middle]
    return {"type": "Sequential", "layers": layers[: -len(middle)], **keys}


def adam(name, pattern="*", **keys):
    """Its large `eps` keeps it from magnifying rounding."""
    return {"name": name, "type": "Adam", "lr": 0.02, "eps": 1e-3, "params": [pattern], **keys}


def describe(layers, optimizers, *step, forward=("return self.net(x)",), **module):
    body = {"layers": layers, "inputs": ["x"], "forward": list(forward), **module}
    doc = {"mlower": 1, "modules": {"Net": body}, "model": {"type": "Net"}}
    doc |= {"inputs": {"x": {"shape": [8, 5]}}, "targets": {"y": {"shape": [8, 3]}}}
    return doc | {"train_step": list(step)} | ({"optimizers": optimizers} if optimizers else {})


NET = {"net": mlp(5, 9, 3)}

# Linear layers that a batch uses only if its first row asks for them, with one optimizer each.
EXPERT_OPTIMIZERS = [
    {"type": "AdamW", "eps": 1e-3, "weight_decay": 0.5, "amsgrad": True, "lr": "0.05 / (1 + step)"},
    {"type": "SGD", "lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    {"type": "Adagrad", "lr": 0.1, "lr_decay": 0.5, "eps": 1e-3},
    {"type": "RMSprop", "eps": 1e-2, "centered": True, "momentum": 0.5},
    {"type": "Adadelta", "weight_decay": 0.1, "eps": 1e-3},
]
EXPERTS = NET | {"experts": {"type": "Linear", "in_features": 3, "out_features": 3, "repeat": 5}}
ROUTING = [
    "h = self.net(x)",
    "for i, expert in enumerate(self.experts):",
    "    if x[0, i] > 0.4:",
    "        h = h + expert(h).tanh()",
    "return h",
]


def routed(*step):
    """With no statements, it has the default step."""
    optimizers = [adam("opt", "net.*")]
    for i, optimizer in enumerate(EXPERT_OPTIMIZERS):
        optimizers.append(optimizer | {"name": f"opt{i}", "params": [f"experts.{i}.*"]})
    doc = describe(EXPERTS, optimizers, *step, forward=ROUTING)
    if not step:
        del doc["train_step"]
        doc |= {"loss": "F.mse_loss(output, y)", "clip_grad_norm": 0.4}
    return doc
