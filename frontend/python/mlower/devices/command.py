"""Runs a script under the check, as `python script.py` would run it."""

import os
import runpy
import sys
import traceback

from mlower.devices.context import pretend_gpus
from mlower.devices.diagnostics import Diagnostic
from mlower.devices.optimizers import StepsTaken
from mlower.devices.sites import OWN_FOLDER


def check_script(path: str, arguments: list[str], steps: int) -> int:
    """Prints each diagnostic as it is found, and returns the exit status."""
    severities = []

    def show(diagnostic: Diagnostic) -> None:
        severities.append(diagnostic.severity)
        sys.stdout.flush()
        print(f"{diagnostic}\n", file=sys.stderr)

    sys.argv = [path, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    with pretend_gpus(show, steps):
        status, ending = _run(os.path.abspath(path), steps)
    errors = severities.count("error")
    found = f"{errors or 'no'} device fault{'' if errors == 1 else 's'}"
    print(f"mlower: {found} {ending}", file=sys.stderr)
    return 1 if errors else status


def _run(path: str, steps: int) -> tuple[int, str]:
    """The script's exit status, and how far it came."""
    try:
        runpy.run_path(path, run_name="__main__")
    except StepsTaken:
        return 0, f"in {steps} optimizer step{'' if steps == 1 else 's'}"
    except SystemExit as leaving:
        if isinstance(leaving.code, int) and leaving.code:
            return leaving.code, "before the program failed"
        if leaving.code:
            print(leaving.code, file=sys.stderr)
            return 1, "before the program failed"
    except Exception as failure:
        report = traceback.TracebackException.from_exception(failure)
        hidden = (OWN_FOLDER, "<frozen runpy>", runpy.__file__)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
        print("".join(report.format()), end="", file=sys.stderr)
        return 1, "before the program failed"
    return 0, "in the whole program"
