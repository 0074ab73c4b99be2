"""Builds a model as a library, and knows what a C program needs to link it."""

import os

from support import DEVICE, MLOWER, run

SANITIZERS = os.environ.get("MLOWER_SANITIZED")
SANITIZE = [f"-fsanitize={SANITIZERS}"] if SANITIZERS else []
SYSTEM = ["-pthread", "-lm", "-ldl", *SANITIZE]


def library(description, output, *flags):
    emit = "shared" if ".so" in output.name else "lib"
    run(MLOWER, "build", description, "--emit", emit, "-o", output, "--device", DEVICE, *flags)
    return output
