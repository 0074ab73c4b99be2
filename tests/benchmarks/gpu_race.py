"""Times mlower's binaries beside PyTorch on a GPU, on the same work.

    python gpu_race.py [--infer] [WORKLOAD-PRECISION ...]

Each race has a process of its own. All compile side by side, and then take the GPU in turn.
PyTorch's whole step is one CUDA graph if it can be. mlower's time is the one that `bench` prints,
since a library's step waits for its loss. Each figure is the best round.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from cuda_graphs import captured
from peers import torch_step
from reference import Reference, load
from support import MLOWER, MODELS, WORKLOADS, run, settings
from timing import best_step_times, conclude, cycling, report

BATCHES = 8
PRECISIONS = ("bf16", "tf32")
ROUND_SECONDS = 0.2


class Race:
    def __init__(self, name, args):
        workload, self.precision = name.split("-")
        model, sizes = WORKLOADS[workload]
        self.name, self.args, self.path = name, args, MODELS / f"{model}.json"
        self.device, self.consts = ("cpu", {}) if args.rehearse else ("cuda", sizes["cuda"])
        self.binary = args.binaries / name
        if not self.binary.exists():
            flags = ["--device", "cuda", "--precision", self.precision, *settings(self.consts)]
            run(MLOWER, "build", self.path, "-o", self.binary, *flags)
        self.data = Reference(load(self.path, **self.consts)).sample(BATCHES)
        self.peers, self.remarks = {}, []

    def add_peer(self, name):
        doc = load(self.path, **self.consts)
        for optimizer in doc["optimizers"]:
            optimizer |= {"fused": True, "capturable": self.device == "cuda"}
        reference = Reference(doc, self.device)
        batches = [reference.batch(self.data, i) for i in range(BATCHES)]
        step = torch_step(reference, self.args.infer, self.precision, name == "compile")
        try:
            step(batches[0])
        except RuntimeError as error:
            self.remarks.append(f"{name} fails: {str(error).splitlines()[0][:60]}")
        else:
            self.peers[name] = step, reference.model, batches
        torch.cuda.empty_cache()

    def runner(self, name):
        step, model, batches = self.peers[name]
        if self.device == "cuda" and (replay := captured(step, model, batches[0])):
            step, name = replay, f"{name}+graph"
        launch = cycling(step, batches)

        def run_steps(count):
            launch(count)
            if self.device == "cuda":
                torch.cuda.synchronize()

        return name, run_steps

    def binary_step_time(self, steps):
        printed = run(self.binary, "bench", "--steps", steps, *["--infer"] * self.args.infer).stdout
        number, unit = re.search(r"then ([\d.]+) (\w+) a step", printed).groups()
        return float(number) * {"s": 1, "ms": 1e-3, "us": 1e-6}[unit]

    def measure(self):
        times = best_step_times(dict(map(self.runner, self.peers)), self.args.rounds, ROUND_SECONDS)
        steps = BATCHES + int(ROUND_SECONDS / min(times.values()))
        ours = min(self.binary_step_time(steps) for _ in range(self.args.rounds))
        return report(self.name, times | {"mlower": ours}, self.remarks)


def work(name, args, compiles, pipe):
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "fp32" not in name
    torch.backends.cudnn.benchmark = True
    race = Race(name, args)
    race.add_peer("eager")
    if compiles:
        race.add_peer("compile")
    else:
        race.remarks.append("without torch.compile")
    pipe.send("ready")
    pipe.recv()
    pipe.send(race.measure())


class Worker:
    def __init__(self, name, args, compiles):
        context = multiprocessing.get_context("spawn")  # CUDA does not outlive a fork
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=work, args=(name, args, compiles, other_end))
        self.process.start()

    def is_ready(self, seconds):
        try:
            return self.pipe.poll(seconds) and self.pipe.recv() == "ready"
        except EOFError:
            return False

    def race(self):
        """The ratio; None if the process has failed, and has said why."""
        try:
            self.pipe.send("go")
            return self.pipe.recv()
        except (BrokenPipeError, EOFError):
            return None
        finally:
            self.stop()

    def stop(self):
        self.process.kill()
        self.process.join()


def prepare(args):
    """A worker for each race, once all are ready. A late one starts again without torch.compile."""
    deadline = time.monotonic() + args.compile_seconds
    workers = {name: Worker(name, args, args.compile_seconds > 0) for name in args.races}
    late = [n for n in workers if not workers[n].is_ready(max(deadline - time.monotonic(), 0))]
    for name in late if args.compile_seconds else ():
        workers[name].stop()
        workers[name] = Worker(name, args, False)
    for name in late:
        workers[name].is_ready(None)
    return workers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "races", nargs="*", default=[f"{w}-{p}" for p in PRECISIONS for w in WORKLOADS]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--infer", action="store_true")
    parser.add_argument("--binaries", type=Path, help="keeps a built WORKLOAD-PRECISION for each")
    parser.add_argument("--compile-seconds", type=int, default=900, help="for torch.compile")
    parser.add_argument("--rehearse", action="store_true", help="small sizes; PyTorch on the CPU")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.binaries = args.binaries or Path(folder)
        ratios = {name: worker.race() for name, worker in prepare(args).items()}
    if failed := [name for name, ratio in ratios.items() if ratio is None]:
        raise SystemExit(f"these races failed: {', '.join(failed)}")
    for precision in dict.fromkeys(name.split("-")[1] for name in ratios):
        print(precision, end=": ")
        conclude([ratio for name, ratio in ratios.items() if name.endswith(precision)])


if __name__ == "__main__":
    main()
