"""Runs binaries on the simulated GPU, and reads its counters."""

import json

from support import ROOT, run

SIMULATE = ROOT / "scripts" / "with-simulated-gpu"


def with_settings(settings, *command):
    return ["env", *(f"{name}={value}" for name, value in settings.items()), *command]


def counters(case, *arguments, **settings):
    """Runs the binary. A real GPU counts nothing."""
    file = case.folder / "counters.json"
    file.write_text("{}")
    run(*with_settings(settings | {"SIMULATED_GPU_COUNTERS": file}, case.binary, *arguments))
    return json.loads(file.read_text())
