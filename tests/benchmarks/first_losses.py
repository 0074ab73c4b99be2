"""Compares a workload's first losses on a GPU with those of PyTorch in float32, at full size.

    python first_losses.py --binaries FOLDER WORKLOAD-PRECISION

One batch is trained on again and again, so the losses fall fast, and a wrong gradient shows in
them. It exits with 1 if they differ by more than the precision explains.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from reference import Reference, load
from safetensors.torch import save_file
from support import MODELS, WORKLOADS, losses, run

STEPS = 6
# Shares of the first loss, and of how far PyTorch's losses move from it.
TOLERANCES = {"tf32": (1e-3, 0.03), "bf16": (3e-3, 0.08)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", help="of a binary in the folder, such as gpt-bf16")
    parser.add_argument("--binaries", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true", help="small sizes; PyTorch on the CPU")
    args = parser.parse_args()
    workload, precision = args.name.split("-")
    model, sizes = WORKLOADS[workload]
    torch.manual_seed(1)
    torch.backends.cudnn.allow_tf32 = False
    doc = load(MODELS / f"{model}.json", **({} if args.rehearse else sizes["cuda"]))
    reference = Reference(doc, "cpu" if args.rehearse else "cuda")
    data = reference.sample(1)
    with tempfile.TemporaryDirectory() as folder:
        weights, file, log = (Path(folder) / name for name in ("weights", "data", "log"))
        save_file(reference.state(), weights)
        save_file(data, file)
        files = ["--weights", weights, "--data", file, "--log", log]
        run(args.binaries / args.name, "train", *files, "--steps", STEPS)
        ours = losses(log)
    theirs = torch.tensor([reference.train_step(reference.batch(data, 0)) for _ in range(STEPS)])
    of_loss, of_change = TOLERANCES[precision]
    allowed = of_loss * theirs[0] + of_change * (theirs - theirs[0]).abs().cummax(0).values
    agrees = bool(((ours - theirs).abs() <= allowed).all())
    rows = [f"{args.name}: the losses {'agree' if agrees else 'DIFFER'}"]
    for side, curve in (("mlower", ours), ("PyTorch", theirs)):
        rows.append(f"  {side:8}" + "".join(f"{loss:10.5f}" for loss in curve.tolist()))
    print("\n".join(rows) + "\n", end="")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
