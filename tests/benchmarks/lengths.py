"""Times all-MiniLM-L6-v2, which is downloaded, on sentences of mixed lengths, one at a time.

    python lengths.py [--rounds N] [ROW ...]

mlower, ONNX Runtime and OpenVINO each have one build for every length from 1 to 256, and are first
compared with eager PyTorch. A row has the mean time of a sentence. The row `fixed` compares mlower's
build with builds for one length.
"""

import argparse
import tempfile
from pathlib import Path

import mlower
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from peers import ONNX_PEERS
from timing import best_step_times, conclude, cycling, report

NAME, LONGEST, FIXED = "sentence-transformers/all-MiniLM-L6-v2", 256, (16, 64, 256)
ROWS = {
    "short": [5, 13, 8, 17, 11, 23, 7, 19],
    "medium": [41, 67, 29, 53, 90],
    "long": [131, 200, 107, 163],
    "mix": [12, 47, 6, 200, 21, 9, 74, 15, 33, 5, 118, 26, 10, 58, 18, 149],
}
DYNAMIC = {"ids": {1: torch.export.Dim("length", min=1, max=LONGEST)}}


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, ids):
        return F.normalize(self.encoder(ids).last_hidden_state.mean(1))


def sentence(length):
    return torch.randint(1000, 9000, (1, length))


def start_peers(model, file):
    def embedder(infer):
        return lambda ids: infer({"ids": ids})[0]

    torch.onnx.export(model, (sentence(64),), file, dynamic_shapes=DYNAMIC, verbose=False)
    return {name: embedder(start(file, "fp32")) for name, start in ONNX_PEERS.items()}


def start_mlower(model, file, length, **options):
    mlower.export(model, file, inputs={"ids": sentence(length)}, outputs=["embedding"], **options)
    return mlower.load(file, threads=torch.get_num_threads())


def mean_times(model, sides, lengths, rounds):
    """Checks each side at these lengths, and gives its best mean time for a sentence of them."""
    sentences = [sentence(length).numpy() for length in lengths]
    for ids in sentences:
        with torch.no_grad():
            expected = model(torch.from_numpy(ids)).numpy()
        for name, embed in sides.items():
            error = np.linalg.norm(embed(ids) - expected)
            assert error < 1e-4, f"{name}: off by {error} at length {ids.shape[1]}"

    def runner(embed):
        return lambda passes: cycling(embed, sentences)(passes * len(sentences))

    times = best_step_times({name: runner(embed) for name, embed in sides.items()}, rounds)
    return {name: time / len(lengths) for name, time in times.items()}


def compare_with_fixed(model, net, rounds, folder):
    for length in FIXED:
        with start_mlower(model, folder / f"fixed{length}.json", length) as fixed:
            times = mean_times(model, {"fixed": fixed, "mlower": net}, [length], rounds)
        report(f"fixed at {length}", times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", default=[*ROWS, "fixed"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = Embedder().eval()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        net = start_mlower(model, folder / "net.json", 64, dynamic_shapes=DYNAMIC)
        if rows := [row for row in args.rows if row != "fixed"]:
            sides = start_peers(model, folder / "peer.onnx") | {"mlower": net}
            conclude([report(r, mean_times(model, sides, ROWS[r], args.rounds)) for r in rows])
        if "fixed" in args.rows:
            compare_with_fixed(model, net, args.rounds, folder)


if __name__ == "__main__":
    main()
