"""Finds the `mlower` command, and has it build a description into its cache as a shared library."""

import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlower.errors import Error

VERSION = "0.1.0"

FilePath = str | os.PathLike[str]


@dataclass
class Build:
    manifest: dict[str, Any]  # what `mlower library` prints
    warnings: str


def find_compiler() -> str | None:
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return os.environ.get("MLOWER") or shutil.which("mlower", path=folders)


def run(compiler: str, *words: str, **variables: str) -> subprocess.CompletedProcess[bytes]:
    # The command looks there for the NVRTC that comes with PyTorch, activated or not.
    environment = os.environ | {"VIRTUAL_ENV": sys.prefix} | variables
    try:
        done = subprocess.run([compiler, *words], env=environment, capture_output=True, check=False)
    except (OSError, ValueError) as error:
        raise Error(f"cannot run `{compiler}`: {error}") from None
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip()
        raise Error(message or f"`{compiler}` ended with status {done.returncode}")
    return done


@functools.cache
def check_version(compiler: str) -> None:
    """The module and the command ship together, and keep no stable interface between them."""
    found = run(compiler, "--version").stdout.decode(errors="replace").strip()
    if found != f"mlower {VERSION}":
        raise Error(
            f"the Python module is mlower {VERSION}, but `{compiler}` is {found}; install both "
            "from one package, or set MLOWER to the command of this version"
        )


def option_words(name: str, value: Any) -> list[str]:
    """`precision="bf16"` is `--precision=bf16`. A list or a dictionary repeats the option."""
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, Mapping):
        return [f"{flag}={key}={item}" for key, item in value.items()]
    return [f"{flag}={item}" for item in (value if isinstance(value, list | tuple) else [value])]


def path_text(path: FilePath) -> str:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise Error(f"a path is needed, not {type(path).__name__}") from None
    if "\0" in text:
        raise Error(f"the path {text!r} has a null character")
    return text


def run_compiler(*words: str, **variables: str) -> subprocess.CompletedProcess[bytes]:
    """Raises its messages if it fails. `variables` join its environment."""
    compiler = find_compiler()
    if not compiler:
        raise Error("the `mlower` command was not found; put it on the PATH, or set MLOWER to it")
    check_version(compiler)
    return run(compiler, *words, **variables)


def build_library(path: FilePath, options: Mapping[str, Any], **variables: str) -> Build:
    words = [word for name, value in options.items() for word in option_words(name, value)]
    done = run_compiler("library", *words, "--", path_text(path), **variables)
    manifest = json.loads(os.fsdecode(done.stdout).partition("\n")[0])
    return Build(manifest, done.stderr.decode(errors="replace").strip())
