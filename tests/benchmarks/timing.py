"""One clock for every side of a race. A *runner* is a function that takes n steps."""

import math
import time

# Long enough for the threads of every side to stop spinning.
SETTLING_SECONDS = 0.3


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def cycling(step, batches):
    """A runner that gives `step` each of the batches in turn."""

    def run(steps):
        for i in range(steps):
            step(batches[i % len(batches)])

    return run


def best_step_times(runners, rounds, length=0.4):
    """Each runner's best time for a step, over alternating rounds of about `length` seconds."""
    counts, best = {}, dict.fromkeys(runners, math.inf)
    for name, run in runners.items():
        run(2)
        counts[name] = math.ceil(length / (seconds(run, 2) / 2))
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(SETTLING_SECONDS)
            run(1)
            best[name] = min(best[name], seconds(run, counts[name]) / counts[name])
    return best


def report(name, times, remarks=()):
    """Prints a row, and returns its ratio: the fastest peer's time over mlower's."""
    ratio = min(best for side, best in times.items() if side != "mlower") / times["mlower"]
    cells = [f"{side} {best * 1e3:.3f} ms" for side, best in times.items()]
    print(f"{name:18} ratio {ratio:.2f}", *cells, *remarks, sep="  ", flush=True)
    return ratio


def conclude(ratios):
    mean = math.exp(sum(map(math.log, ratios)) / len(ratios))
    print(f"worst ratio {min(ratios):.2f}, geometric mean {mean:.2f}")
