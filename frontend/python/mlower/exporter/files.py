"""Lays a description out as text, has the compiler look it over, and writes it with its weights."""

import difflib
import json
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from mlower.compiler import find_compiler
from mlower.errors import ExportError
from mlower.exporter.statements import Origins

WIDTH = 120


@dataclass
class Exported:
    description: dict[str, Any]
    weights: dict[str, torch.Tensor]  # the model's own tensors, not copies
    origins: Origins


def lay_out(value: Any, indent: str = "", key: str = "") -> str:
    """JSON with a line for each statement, and for each layer that holds no others."""
    flat = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list):
        return flat
    items = list(value.values()) if isinstance(value, dict) else value
    is_leaf = "type" in value and not any(
        isinstance(item, dict | list) and len(str(item)) > 40 for item in items
    )
    if (
        key not in ("modules", "forward")
        and '"forward"' not in flat
        and (is_leaf or len(indent + key + flat) < WIDTH)
    ):
        return flat
    inner = indent + "  "
    if isinstance(value, list):
        rows, brackets = [lay_out(item, inner) for item in value], "[]"
    else:
        rows = [f"{lay_out(k)}: {lay_out(v, inner, k)}" for k, v in value.items()]
        brackets = "{}"
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(rows) + f"\n{indent}{brackets[1]}"


def check_model(exported: Exported, path: Path) -> None:
    """Raises the first error that the compiler finds in these modules, at its line of Python."""
    compiler = find_compiler()
    if not compiler:
        warnings.warn(
            "the `mlower` command was not found, so the export is unchecked", stacklevel=4
        )
        return
    training = ("targets", "loss", "metrics", "optimizers")
    text = lay_out({k: v for k, v in exported.description.items() if k not in training})
    origins = exported.origins
    path.write_text(text, encoding="utf-8")
    command = [compiler, "check", str(path), "--diagnostics", "json", "--allow", "no-gradient"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if done.returncode not in (0, 1):
        raise ExportError(f"`mlower check` ended with status {done.returncode}: {done.stderr}")
    for error in json.loads(done.stdout):
        row = text.split("\n")[error["line"] - 1].strip(" ,") if error["line"] else ""
        statement = json.loads(row).strip() if row.startswith('"') and '": ' not in row else row
        if error["severity"] == "error" and error["code"] != "no-gradient":
            message = f"{error['message']}, in `{statement[:200]}`"
            # A loop, or the merging of the two modes, may have reworded the statement a little.
            nearest = difflib.get_close_matches(statement, origins, n=1)
            raise ExportError(message, origins[nearest[0]] if nearest else None)


def write_files(exported: Exported, path: Path) -> None:
    path.write_text(lay_out(exported.description) + "\n", encoding="utf-8")
    # safetensors refuses tensors that share memory, as tied ones do.
    copies = {
        k: v.detach().cpu().clone(memory_format=torch.contiguous_format)
        for k, v in exported.weights.items()
    }
    save_file(copies, path.with_suffix(".safetensors"), metadata={"format": "pt"})
    shutil.copymode(path, path.with_suffix(".safetensors"))


def publish(staged: Path, path: Path) -> None:
    staged.with_suffix(".safetensors").replace(path.with_suffix(".safetensors"))
    staged.replace(path)
