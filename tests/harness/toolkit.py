"""What NVIDIA's toolkit can tell without a GPU."""

import ctypes
import os
import re
from pathlib import Path

import pytest

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def toolkit_file(name):
    found = [path for folder in ("lib64", "lib") for path in (TOOLKIT / folder).glob(name)]
    if not found:
        pytest.skip(f"the toolkit has no {name}")
    return found[0]


def assembler_log(source, architecture):
    """What ptxas says of each kernel, through NVRTC."""
    ctypes.CDLL(toolkit_file("libnvrtc-builtins.so.*"))
    nvrtc, program = ctypes.CDLL(toolkit_file("libnvrtc.so.1?")), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"model.cu", 0, None, None)
    words = [f"-arch={architecture}", "--fmad=false", "--no-cache", "--ptxas-options=-v"]
    options = (ctypes.c_char_p * len(words))(*(word.encode() for word in words))
    status, size = nvrtc.nvrtcCompileProgram(program, len(words), options), ctypes.c_size_t()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()
    return log.value.decode()


def spills(source, architecture):
    """The bytes that each kernel spills, for those that do."""
    pattern = r"Function properties for (\w+)\n.* (\d+) bytes spill stores"
    sizes = dict(re.findall(pattern, assembler_log(source, architecture)))
    assert len(sizes) >= source.count("__global__")
    return {name: int(size) for name, size in sizes.items() if size != "0"}
