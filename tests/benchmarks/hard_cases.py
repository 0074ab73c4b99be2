"""Times operations at sizes where a plain composition would do far too much work, beside PyTorch.

python hard_cases.py [CASE ...]
"""

import sys
import tempfile
from pathlib import Path

import torch
from reference import Reference
from shared_library import Compiled
from support import agree, write
from timing import best_step_times, conclude, cycling, report

TABLE = {"type": "Embedding", "num_embeddings": 1_000_000, "embedding_dim": 64, "sparse": True}
ATTEND = "F.scaled_dot_product_attention(*(x * self.scale).unbind(0), is_causal=True)"
RESIZE = "F.interpolate(x, size=(224, 224), mode='bilinear', antialias=True)"


def floats(*shape):
    return {"shape": shape}


def ids(high, *shape):
    return {"shape": shape, "dtype": "int64", "range": [0, high]}


# name: (input, expression)
INFERENCE = {
    "top_50": (floats(8, 50257), "x.topk(50).values"),
    "nearest": (floats(1024, 1024), "x.topk(3, largest=False).values"),
    "median": (floats(8, 100001), "x.median(1).values"),
    "isin": (ids(100000, 60000), "torch.isin(x[:50000], x[50000:]).float()"),
    "fft_65536": (floats(16, 65536), "torch.fft.rfft(x).abs()"),
    "fft_prime": (floats(4, 4099), "torch.fft.rfft(x).abs()"),
    "cdist": (floats(2048, 512), "torch.cdist(x, x.flip(1))"),
    "resize": (floats(4, 3, 1024, 1024), RESIZE),
    "attention_8k": (floats(3, 1, 2, 8192, 64), ATTEND),
}
TRAINING = {
    "sparse_table": (ids(1_000_000, 256), "self.table(x)"),
    "attention_2k": (floats(3, 1, 4, 2048, 64), ATTEND),
}


def description(name):
    port, expression = (INFERENCE | TRAINING)[name]
    module = {"inputs": ["x"], "forward": [f"return {expression}"]}
    if "self.table" in expression:
        module["layers"] = {"table": TABLE}
    else:
        module["parameters"] = {"scale": "torch.ones(())"}
    doc = {"mlower": 1, "modules": {"M": module}, "model": {"type": "M"}, "inputs": {"x": port}}
    if name in TRAINING:
        doc |= {"loss": "output.square().mean()", "optimizers": [{"type": "SGD", "lr": 0.01}]}
    return doc


def race(name, folder):
    doc = description(name)
    reference, compiled = Reference(doc), Compiled(write(doc, folder))
    batches = [reference.batch(reference.sample(1), 0)]
    if name in TRAINING:
        eager, ours = reference.train_step, compiled.trainer(batches)
    else:
        eager = torch.inference_mode()(reference.forward)
        expected = eager(batches[0])["output"].contiguous()
        got = torch.empty(expected.shape)
        ours = compiled.runner("infer", batches, [got])
        ours(1)
        agree(name, got, expected, expected, 1e-4)
    runners = {"eager": cycling(eager, batches), "mlower": ours}
    return report(name, best_step_times(runners, rounds=2, length=0.2))


def main():
    with tempfile.TemporaryDirectory() as folder:
        conclude([race(name, Path(folder)) for name in sys.argv[1:] or INFERENCE | TRAINING])


if __name__ == "__main__":
    main()
