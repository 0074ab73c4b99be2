"""Moves an export's files to where the user wants them, and loses none of the user's own."""

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path

import safetensors

from mlower.errors import ExportError
from mlower.exporter.files import EXPORT_MARK, weights_path


def check_destination(path: Path) -> None:
    if not path.name or path == weights_path(path):
        raise ExportError(f"`{path}` cannot be the description's name; give one such as `net.json`")
    for each in (path, weights_path(path)):
        if each.exists() and not each.is_file():
            raise ExportError(f"`{each}` is there, and is not a file; export to another name")
    if not path.parent.is_dir():
        raise ExportError(f"the folder `{path.parent}` does not exist; make it first")


def is_exported(weights: Path) -> bool:
    with (
        contextlib.suppress(safetensors.SafetensorError, OSError),
        safetensors.safe_open(weights, "pt") as file,
    ):
        return EXPORT_MARK in (file.metadata() or {})
    return False


def input_order(description: Path) -> list[str]:
    """Empty for a file that no export wrote."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads(description.read_bytes())["inputs"])
    return []


def order_warnings(staged: Path, path: Path) -> list[str]:
    old, new = input_order(path), input_order(staged)
    if [name for name in old if name in new] == [name for name in new if name in old]:
        return []
    return [
        f"the order of the inputs in `{path}` changes from {', '.join(old)} to {', '.join(new)}, "
        "as forward has them; change the order of the arguments where C calls its library"
    ]


def publish(staged: Path, path: Path) -> list[str]:
    """Both files or neither. Returns warnings."""
    warnings, weights = order_warnings(staged, path), weights_path(path)
    for new, old in ((staged, path), (weights_path(staged), weights)):
        if old.exists():
            shutil.copymode(old, new)
    aside = staged.with_name("replaced")  # removed with the temporary folder
    if os.path.lexists(weights) and not is_exported(weights):
        names = (f"{weights}.old{count if count > 1 else ''}" for count in itertools.count(1))
        aside = Path(next(name for name in names if not os.path.lexists(name)))
        warnings.append(f"`{weights}` was not written by an export, so it is kept as `{aside}`")
    with contextlib.ExitStack() as undo:
        if os.path.lexists(weights):
            weights.rename(aside)
            undo.callback(aside.rename, weights)
        weights_path(staged).rename(weights)
        undo.callback(weights.unlink)
        staged.replace(path)
        undo.pop_all()
    return warnings
