"""The rows a second that two ranks of one thread each train, over those of one rank.

python scaling.py [WORKLOAD...]

It needs Open MPI and two idle cores. Each figure is the best of three rounds of `bench`.
"""

import re
import sys
import tempfile
from pathlib import Path

from support import MLOWER, MODELS, ON_ONE_MACHINE, WORKLOADS, run, settings

BAR, ROUNDS, STEPS = 1.7, 3, 60


def steps_a_second(binary, ranks):
    launch = ["mpirun", "--allow-run-as-root", "-n", ranks]
    launch += [word for setting in ON_ONE_MACHINE.items() for word in ("--mca", *setting)]
    report = run(*launch, binary, "bench", "--threads", 1, "--steps", STEPS).stdout
    return float(re.findall(r"([\d.]+) steps/s", report)[0])


def main():
    short = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ("resnet", "gpt"):
            (model, sizes), binary = WORKLOADS[name], Path(folder) / name
            flags = ["--distributed", *settings(sizes["cpu"])]
            run(MLOWER, "build", MODELS / f"{model}.json", "-o", binary, *flags)
            rounds = [[steps_a_second(binary, ranks) for ranks in (1, 2)] for _ in range(ROUNDS)]
            one, two = map(max, zip(*rounds, strict=True))
            ratio = 2 * two / one
            times = f"a step of one rank {1e3 / one:.1f} ms, of two {1e3 / two:.1f} ms"
            print(f"{name:18} ratio {ratio:.2f} (at least {BAR})  {times}", flush=True)
            short += ratio < BAR
    return int(short > 0)


if __name__ == "__main__":
    sys.exit(main())
