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
