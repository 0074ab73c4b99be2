"""Runs `python -m mlower check` in a fork of this process, which has imported PyTorch already."""

import gc
import multiprocessing
import os
import re
import runpy
import sys
import traceback
from typing import NamedTuple

import mlower.devices.command  # noqa: F401
import torch
import torch._dynamo  # noqa: F401
from mlower.__main__ import main

# Autograd counts the devices once. If it first saw pretend ones, it would refuse to run in a fork.
torch.ones(1, requires_grad=True).sum().backward()


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def codes(self):
        return re.findall(r"\b(?:error|warning)\[[\w-]+\]", self.err)


def forked(function, folder):
    """A fork keeps what a script sets, and what libraries cache of the GPU, from other tests."""

    def child():
        gc.freeze()  # or each collection would copy the pages that it shares with its parent
        os.chdir(folder)
        with open("out.txt", "w") as sys.stdout, open("err.txt", "w") as sys.stderr:
            try:
                status = function()
            except Exception:
                traceback.print_exc()
                status = 99
        os._exit(status)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return Run(process.exitcode, *((folder / name).read_text() for name in ("out.txt", "err.txt")))


def check(text, folder, *options, arguments=()):
    (folder / "train.py").write_text(text)
    return forked(lambda: main(["check", *options, "train.py", *arguments]), folder)


def run_on_cpu(text, folder):
    def run():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        runpy.run_path("train.py", run_name="__main__")
        return 0

    (folder / "train.py").write_text(text)
    return forked(run, folder)


def edited(text, said):
    """The text with each edit made that the diagnostics spell out, and not its alternative."""
    said = re.sub(", or add .*", "", said)
    for old, number, new in set(re.findall(r"replace `(.*?)` on line (\d+).*? with `(.*?)`", said)):
        *before, rest = text.split("\n", int(number) - 1)
        pattern = re.escape(old).replace(
            re.escape("..."), r"(.*?\n *)" if "(..." in old else r"\.\.\."
        )
        found = re.search(rf"(?<![\w.]){pattern}", rest, re.DOTALL)
        new = new.replace("...", found[1]) if found.groups() else new
        text = "\n".join([*before, rest[: found.start()] + new + rest[found.end() :]])
    lines = text.splitlines()
    for statement, number in re.findall(r"add `(.*?)` before line (\d+)", said):
        line = lines[int(number) - 1]
        lines[int(number) - 1] = f"{line[: len(line) - len(line.lstrip())]}{statement}\n{line}"
    return "\n".join(lines)
