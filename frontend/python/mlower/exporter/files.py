"""Writes an export's two files into a temporary folder, and has the compiler look them over."""

import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from mlower.compiler import find_compiler
from mlower.errors import ExportError
from mlower.exporter.layout import Row, lay_out
from mlower.exporter.source import user_line

EXPORT_MARK = "mlower.export"  # a key of the weights' metadata
LONGEST_QUOTE = 200
# The model is described all the same, and `mlower check` explains these with the description.
GROUP_MISTAKES = {
    "mixed-optimizer-groups", "no-gradient", "parameter-in-no-group", "parameter-in-two-groups",
}  # fmt: skip


@dataclass
class Exported:
    description: dict[str, Any]
    weights: dict[str, torch.Tensor]  # the model's own tensors, not copies
    warnings: list[str]  # for the user, once the export has succeeded
    has_conditions: bool = False  # on data


def weights_path(description: Path) -> Path:
    return description.with_suffix(".safetensors")


def refusal(error: Mapping[str, Any], rows: Sequence[Row]) -> ExportError:
    """At the user's line for the statement, or else for a call that leads to it."""
    found = [rows[each["line"] - 1] for each in (error, *error["notes"]) if each["line"]]
    quote = f", in `{found[0].text.strip(' ,')[:LONGEST_QUOTE]}`" if found else ""
    cure = f"; {error['help']}" if error["help"] else ""
    return ExportError(f"{error['message']}{quote}{cure}", user_line(row.origin for row in found))


def check_description(path: Path, exported: Exported, defers: bool = True) -> None:
    """Raises the first error, at its line of Python. If it `defers`, but for `GROUP_MISTAKES`."""
    compiler = find_compiler()
    if not compiler:
        exported.warnings.append("the `mlower` command was not found, so the export is unchecked")
        return
    command = [compiler, "check", str(path), "--diagnostics", "json"]
    command += ["--allow", "no-gradient"] if defers else []
    try:
        done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    except OSError as failure:
        raise ExportError(
            f"cannot run `{compiler}`: {failure.strerror}; set MLOWER to it"
        ) from None
    if done.returncode not in (0, 1):
        raise ExportError(f"`mlower check` ended with status {done.returncode}: {done.stderr}")
    for error in json.loads(done.stdout):
        if error["severity"] == "error" and not (defers and error["code"] in GROUP_MISTAKES):
            raise refusal(error, list(lay_out(exported.description)))


def write_files(exported: Exported, path: Path) -> None:
    rows = lay_out(exported.description)
    path.write_text("".join(f"{row.text}\n" for row in rows), encoding="utf-8")
    check_description(path, exported)
    # safetensors refuses tensors that share memory, as tied ones do. Only those are copied.
    tensors, seen = {}, set()
    for name, weight in exported.weights.items():
        tensor = weight.detach().cpu().resolve_conj().contiguous()
        storage = tensor.untyped_storage()
        is_shared = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        tensors[name] = tensor.clone() if is_shared else tensor
        seen.add(storage.data_ptr())
    save_file(tensors, weights_path(path), metadata={"format": "pt", EXPORT_MARK: "1"})
    shutil.copymode(path, weights_path(path))
