"""The `mlower` command: its usage, its outputs, its cache, and what a failure leaves behind."""

import json
import os
import platform
import pty
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from binaries import SANITIZED, refused
from safetensors.torch import load_file, save_file
from support import MLOWER, ROOT, TESTS, attempt, build, run, write

LINE = TESTS / "embedding" / "line.json"
COMMANDS = ["build", "run", "library", "check", "explain", "dump", "opt", "ops", "passes", "doctor"]
BROKEN = {"mlower": 1, "model": {"type": "Linaer"}, "inputs": {"x": {"shape": [1]}}}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    path = tmp_path_factory.mktemp("line") / "line"
    run(MLOWER, "build", LINE, "-o", path)
    return path


def function_of(statements, shape):
    module = {"inputs": ["x"], "forward": statements}
    doc = {"mlower": 1, "modules": {"M": module}, "model": {"type": "M"}}
    return doc | {"inputs": {"x": {"shape": shape}}}


def undocumented(helps, page):
    flags = re.compile(r"--[a-z][a-z-]*")
    return set(flags.findall(helps)) - set(flags.findall((ROOT / "docs" / page).read_text()))


def pass_names():
    return [row.split()[0] for row in run(MLOWER, "passes").stdout.splitlines()]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "usage: mlower COMMAND"),
        ("biuld m.json", "did you mean `build`?"),
        ("train m.json", "`mlower run MODEL.json train`"),
        ("export m.py", "call `mlower.export` in Python"),
        ("build", "mlower build MODEL.json"),
        ("build a.json b.json", "unexpected argument `b.json`"),
        ("build m.json --devcie cuda", "did you mean `--device`?"),
        ("build m.json --devic=cuda", "did you mean `--device`?"),
        ("build m.json -x", "no option `-x`"),
        ("build m.json -o", "`-o` needs a value"),
        ("build m.json --output=", "is empty"),
        ("build m.json --werror=1", "takes no value"),
        ("build m.json --emit sharde", "did you mean `shared`?"),
        ("check m.json --device gpu", "cpu|cuda|cuda:N"),
        ("check m.json --set batch", "NAME=VALUE"),
        ("check m.json --memory 1.5G", "N[K|M|G]"),
        ("check m.json --allow no-gradeint", "did you mean `no-gradient`?"),
        ("check m.json --embed w", "`mlower check` has no option `--embed`"),
        ("dump m.json --after autodif", "did you mean `autodiff`?"),
        ("dump m.json --after all --format asm", "ir and dot"),
        ("opt m.ir --passes devices,nothing", "no pass `nothing`"),
        ("run m.json", "too few arguments"),
        ("run m.json --steps 3 train", "follow COMMAND"),
        ("doctor now", "unexpected argument"),
    ],
)
def test_bad_usage(words, said):
    done = attempt(MLOWER, *words.split())
    assert (done.returncode, done.stdout) == (2, "") and said in done.stderr, done.stderr


def test_help_and_the_manual_name_the_same_options():
    assert re.fullmatch(r"mlower \d+\.\d+\.\d+\n", run(MLOWER, "--version").stdout)
    assert re.findall(r"^  (\w+) ", run(MLOWER, "--help").stdout, re.MULTILINE) == COMMANDS
    helps = "".join(run(MLOWER, command, "--help").stdout for command in COMMANDS)
    assert "--depfile" in helps and undocumented(helps, "cli.md") == set()


def test_a_programs_help_and_the_manual_name_the_same_options(binary):
    verbs = ["train", "infer", "eval", "bench", "info"]
    helps = "".join(run(binary, verb, "--help").stdout for verb in verbs)
    assert "--save-best" in helps and undocumented(helps, "running.md") == set()


def test_diagnostics_as_json(tmp_path):
    assert json.loads(run(MLOWER, "check", LINE, "--diagnostics", "json").stdout) == []
    done = attempt(MLOWER, "build", write(BROKEN, tmp_path), "--diagnostics", "json")
    assert (done.returncode, done.stderr) == (1, "")
    assert [entry["severity"] for entry in json.loads(done.stdout)] == ["error"]
    assert json.loads(run(MLOWER, "explain", LINE, "--json", "--diagnostics=json").stdout)["values"]


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_colour_is_for_terminals(no_colour, tmp_path):
    command = [MLOWER, "check", write(BROKEN, tmp_path)]
    assert "\x1b[" not in attempt(*command).stderr
    reader, terminal = pty.openpty()
    settings = os.environ | {"TERM": "xterm", "NO_COLOR": no_colour}
    subprocess.run(command, stderr=terminal, env=settings, check=False)
    assert (b"\x1b[" in os.read(reader, 4096)) == (not no_colour)
    os.close(reader)
    os.close(terminal)


def test_distributed_makes_no_object_file():
    done = attempt(MLOWER, "build", LINE, "--distributed", "-o", "line.o")
    assert done.returncode == 1 and "error[unsupported]" in done.stderr


def test_dump_after_every_pass():
    stages = re.findall(r"^; after (\w+)$", run(MLOWER, "dump", LINE, "--after=all").stdout, re.M)
    assert stages == ["frontend", *pass_names()]
    assert (
        run(MLOWER, "dump", LINE).stdout == run(MLOWER, "dump", LINE, "--after", stages[-1]).stdout
    )


@pytest.mark.parametrize(
    ("form", "mark"),
    [("dot", "digraph"), ("llvm", "@mlrt_run_jobs("), ("asm", "main:"), ("cuda", "__global__")],
)
def test_dump_formats(form, mark):
    assert mark in run(MLOWER, "dump", LINE, "--format", form).stdout


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_opt_reads_ir_as_editors_save_it(encoding, line_end):
    text = run(MLOWER, "dump", LINE, "--after", "frontend").stdout
    Path("m.ir").write_text(text, encoding, newline=line_end)
    assert run(MLOWER, "opt", "m.ir").stdout == text


def test_opt_names_what_it_cannot_take():
    Path("m.ir").write_text('program "p" stage=traced home=cpu\n')
    refused(["`lowered`, and this one is `traced`"], MLOWER, "opt", "m.ir", "--passes", "simplify")
    Path("m.ir").write_text('program "p" stage=traced home=cpu\n\0entry infer {\n}\n')
    refused(["m.ir:2:1", "not UTF-8 text"], MLOWER, "opt", "m.ir")


def test_opt_takes_up_where_dump_stopped(tmp_path):
    (tmp_path / "m.ir").write_text(run(MLOWER, "dump", LINE, "--after", "frontend").stdout)
    assert "stage=placed" in run(MLOWER, "opt", "m.ir", "--passes", "groups,devices").stdout
    for words in (["m.ir", "--passes", "autodiff"], ["absent.ir"], ["."]):
        done = attempt(MLOWER, "opt", *words)
        assert (done.returncode, done.stdout) == (1, "") and "error[" in done.stderr


def test_stages_are_timed(monkeypatch):
    monkeypatch.setenv("MLOWER_TIME_PASSES", "1")
    rows = [row.split()[0] for row in run(MLOWER, "build", LINE).stderr.splitlines()]
    assert rows == ["frontend", *pass_names(), "cpu", "host", "link"]


def test_a_full_standard_output_is_a_failure():
    with open("/dev/full", "w") as full:
        done = subprocess.run([MLOWER, "ops"], stdout=full, stderr=subprocess.PIPE, check=False)
    assert done.returncode == 1 and b"standard output" in done.stderr


@pytest.mark.parametrize("name", ["timer", "sem"])
def test_a_library_replaces_nothing_of_the_c_library(name, tmp_path):
    model = write(json.loads(LINE.read_text()) | {"name": name}, tmp_path)
    refused([f"its `{name}_", "another `name`"], MLOWER, "build", model, "--emit", "lib")


def test_default_outputs_and_nothing_else(tmp_path):
    for emit in ("exe", "lib", "shared"):
        run(MLOWER, "build", LINE, "--emit", emit)
    assert sorted(os.listdir(tmp_path)) == ["libline.a", "libline.so", "line", "line.h"]


@pytest.mark.skipif(SANITIZED, reason="a sanitized binary needs more")
def test_stands_alone(binary):
    needed = [row.split()[0] for row in run("ldd", binary).stdout.splitlines()]
    allowed = ("linux-vdso", "libc.", "libm.", "libpthread.", "libdl.", "/lib")
    assert [name for name in needed if not name.startswith(allowed)] == []
    assert binary.stat().st_size < 1 << 20
    layout = run("readelf", "--wide", "--sections", "--segments", binary).stdout
    assert ".symtab" in layout and ".debug_" not in layout and " RWE " not in layout


@pytest.mark.skipif(SANITIZED, reason="its debug data names folders")
@pytest.mark.parametrize("emit", ["exe", "lib", "shared"])
def test_same_input_same_bytes(emit, tmp_path):
    folder = tmp_path / '-a, "b" $(c) 模型'
    folder.mkdir()
    run(MLOWER, "build", LINE, "--emit", emit, "-o", "out")
    shutil.copy(LINE, folder)
    run(
        MLOWER,
        "build",
        "--emit",
        emit,
        "-o",
        f"{folder.name}/out",
        "--",
        f"{folder.name}/line.json",
    )
    assert (folder / "out").read_bytes() == (tmp_path / "out").read_bytes()


@pytest.mark.parametrize(
    ("output", "reason"),
    [(".", "folder"), ("no/m", "No such file"), ("pipe", "not a file"), ("line.json", "reads")],
)
def test_impossible_outputs(output, reason, tmp_path):
    shutil.copy(LINE, tmp_path)
    os.mkfifo("pipe")
    done = attempt(MLOWER, "build", "line.json", "-o", output)
    assert done.returncode == 1 and reason in done.stderr, done.stderr
    assert sorted(os.listdir()) == ["line.json", "pipe"]
    assert (tmp_path / "line.json").read_text() == LINE.read_text()


class TestFailedBuild:
    """Each way to fail leaves the old output as it was, and nothing beside it."""

    @pytest.fixture(autouse=True)
    def old_output(self, tmp_path):
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "m").write_text("old")
        yield
        assert [(p.name, p.read_text()) for p in (tmp_path / "out").iterdir()] == [("m", "old")]

    @pytest.fixture
    def archiver(self, tmp_path, monkeypatch):
        """Puts a script in place of `ar`, the last tool of a library's build."""

        def install(script):
            (tmp_path / "ar").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "ar").chmod(0o755)
            monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

        return install

    def test_bad_description(self, tmp_path):
        assert attempt(MLOWER, "build", write(BROKEN, tmp_path), "-o", "out/m").returncode == 1

    def test_tool_fails(self, archiver):
        archiver("echo 'out of ink' >&2; exit 3")
        done = attempt(MLOWER, "build", LINE, "--emit", "lib", "-o", "out/m", "--depfile", "out/d")
        assert done.returncode == 1 and "out of ink" in done.stderr

    @pytest.mark.skipif(SANITIZED, reason="it links by a full path")
    def test_no_linker(self, monkeypatch):
        monkeypatch.setenv("PATH", "out")
        done = attempt(MLOWER, "build", LINE, "-o", "out/m")
        assert done.returncode == 1 and "error[toolchain]: cannot run `cc`" in done.stderr
        done = attempt(MLOWER, "doctor")
        assert done.returncode == 1 and "`cc` is not on the PATH" in done.stdout

    def test_write_fails(self):
        done = subprocess.run(
            [MLOWER, "build", LINE, "-o", "out/m"],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
            capture_output=True,
            check=False,
        )
        assert done.returncode == 1 and b"cannot write `out/m`" in done.stderr

    def test_interrupted(self, archiver):
        archiver('kill -TERM "$PPID"; touch "$2"')
        done = attempt(MLOWER, "build", LINE, "--emit", "lib", "-o", "out/m")
        assert done.returncode == -signal.SIGTERM


def test_run_builds_once_for_each_input(tmp_path, monkeypatch):
    monkeypatch.setenv("MLOWER_TIME_PASSES", "1")
    description = shutil.copy(LINE, tmp_path / "line.json")

    def builds(*flags):
        done = run(MLOWER, "run", description, *flags, "info", "--json")
        assert json.loads(done.stdout)
        return "link" in done.stderr

    assert [builds(), builds(), builds("--set", "batch=3"), builds()] == [True, False, True, False]
    cached = list((tmp_path / "cache" / "mlower" / "run").iterdir())
    os.utime(cached[0], (0, 0))
    description.write_text(LINE.read_text().replace("0.125", "0.25"))
    assert builds()
    assert [path.exists() for path in cached] == [False, True], "an unused binary stays for ever"
    assert attempt(MLOWER, "run", description, "trian").returncode == 2


def test_runs_that_race(tmp_path):
    command = [MLOWER, "run", LINE, "info", "--json"]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({racer.communicate()[0] for racer in racers}) == 1
    assert [racer.returncode for racer in racers] == [0] * 4
    assert len(os.listdir(tmp_path / "cache" / "mlower" / "run")) == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(("cpu", "feature"), [("x86-64", "sse2"), ("x86-64-v4", "avx512f")])
def test_a_named_cpu_runs_or_says_what_it_lacks(cpu, feature):
    run(MLOWER, "build", LINE, "--cpu", cpu)
    done = attempt("./line", "bench", "--steps", 2)
    if feature in Path("/proc/cpuinfo").read_text().split():
        assert done.returncode == 0, done.stderr
    else:
        assert done.returncode == 1 and feature in done.stderr and "--cpu" in done.stderr
    if cpu == "x86-64":
        assert "%ymm" not in run(MLOWER, "dump", LINE, "--cpu", cpu, "--format", "asm").stdout


@pytest.mark.numeric
def test_a_driver_of_many_parts(tmp_path, monkeypatch):
    """A chain of launches, and launches side by side, each longer than one function holds."""
    monkeypatch.setenv("MLOWER_NO_FUSION", "1")
    statements = ["for i in range(200):", "    x = x.roll(1) * 0.5 + x"]
    statements += ["return torch.stack([(x * i).sum() for i in range(200)])"]
    x = torch.arange(8.0) * 1e-30
    save_file({"x": x}, "x")
    run(build(function_of(statements, [8]), tmp_path), "infer", "--data", "x", "--out", "y")
    expected = x.double().sum() * 1.5**200 * torch.arange(200)
    torch.testing.assert_close(load_file("y")["output"].double(), expected, rtol=1e-4, atol=0)
