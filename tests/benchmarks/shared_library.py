"""mlower's side of a race: the model's shared library, in the same process as its peers."""

import torch
from mlower.compiler import build_library
from mlower.library import Library
from timing import cycling


class Compiled:
    """A description's library, called as a C program would: into outputs that it keeps.

    It has as many threads as PyTorch. `options` are those of `mlower.load`.
    """

    def __init__(self, path, weights=None, **options):
        manifest = build_library(path, options).manifest
        self.library = Library(manifest, torch.get_num_threads(), seed=0)
        self.entries = {entry["function"]: entry for entry in manifest["entries"]}
        if weights:
            self.library.call("load_weights", bytes(weights))

    def runner(self, function, batches, outputs):
        """`batches` name dense tensors. `outputs` is a list of them, which each step fills."""
        names = [port["name"] for port in self.entries[function]["inputs"]]
        calls = [[*(batch[name] for name in names), *outputs] for batch in batches]
        # A call's tensors go with their addresses, which they keep valid.
        calls = [([tensor.data_ptr() for tensor in call], call) for call in calls]
        return cycling(lambda call: self.library.call(function, *call[0]), calls)

    def trainer(self, batches):
        loss = torch.zeros(1, dtype=torch.float64)  # has room for either width
        return self.runner("train_step", batches, [loss])
