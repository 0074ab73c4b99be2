"""Data files: every format and type, the cutting into batches, and what is refused."""

import gzip
import json
import struct
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from binaries import (
    SANITIZED,
    assert_equal,
    description,
    lines,
    loaded,
    refused,
    saved,
    wait_for_a_line,
)
from support import DEVICE, build, run

DTYPES = ["bool", "uint8", "int32", "int64", "float32", "float64", "complex64"]


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """Gives back its inputs, one of each type."""
    inputs = {f"a_{dtype}": {"shape": [2, 3, 2], "dtype": dtype} for dtype in DTYPES}
    doc = description(inputs, [f"return {', '.join(inputs)}"], outputs=[f"b_{d}" for d in DTYPES])
    return build(doc, tmp_path_factory.mktemp("echo"))


def echo_command(binary, folder, sources, rows=4):
    """`sources` maps types to the --data that gives that input; the rest get zeros."""
    rest = {f"a_{d}": torch.zeros(rows, 3, 2) for d in DTYPES if d not in sources}
    files = [saved(rest, folder, "rest"), *dict.fromkeys(sources.values())]
    return [binary, "infer", *(f"--data={file}" for file in files), "--out", folder / "out"]


def echoed(binary, folder, sources, rows=4):
    run(*echo_command(binary, folder, sources, rows))
    return {dtype: loaded(folder / "out")[f"b_{dtype}"] for dtype in sources}


def converted(tensor, dtypes):
    return {dtype: tensor.to(getattr(torch, dtype)) for dtype in dtypes}


@pytest.mark.numeric
@pytest.mark.parametrize(
    "stored",
    [*DTYPES[:-1], "int8", "int16", "uint16", "uint32", "uint64", "float16", "bfloat16"],
)
def test_every_type_becomes_every_type(echo, stored, tmp_path):
    values = (torch.arange(24).view(4, 3, 2) * 5).to(getattr(torch, stored))
    file = saved({f"a_{dtype}": values for dtype in DTYPES}, tmp_path)
    assert_equal(echoed(echo, tmp_path, dict.fromkeys(DTYPES, file)), converted(values, DTYPES))


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_small_float(echo, stored, tmp_path):
    dtype = getattr(torch, stored)
    bits = torch.arange(3 << 16).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    values = bits.view(dtype).view(-1, 3, 2)
    got = echoed(echo, tmp_path, {"float64": saved({"a_float64": values}, tmp_path)}, len(values))
    assert_equal(got["float64"], values.double())


def test_large_integers_keep_every_bit(echo, tmp_path):
    values = torch.tensor([2**63 - 1, -(2**63), 2**53 + 1] * 8).view(4, 3, 2)
    np.save(tmp_path / "x.npy", values.numpy().astype(">i8"))
    assert_equal(echoed(echo, tmp_path, {"int64": f"a_int64={tmp_path}/x.npy"})["int64"], values)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("stored", ["<f2", ">f8", ">i2", "|u1", ">c8", "<c16"])
def test_npy(echo, stored, order, version, tmp_path):
    values = np.arange(30).reshape(5, 3, 2) * (1 - 2j if "c" in stored else 1)
    with (tmp_path / "a=b:c.npy").open("wb") as file:
        np.lib.format.write_array(file, values.astype(stored, order=order), version)
    dtypes = ["complex64"] if "c" in stored else DTYPES
    got = echoed(echo, tmp_path, {d: f"a_{d}={file.name}" for d in dtypes}, rows=5)
    assert_equal(got, converted(torch.from_numpy(values), dtypes))


def test_large_integers_are_rounded_once(echo, tmp_path):
    values = torch.full((4, 3, 2), 2**60 + 2**36 + 1)
    got = echoed(echo, tmp_path, {"float32": saved({"a_float32": values}, tmp_path)})
    assert_equal(got["float32"], values.float())


def idx(array):
    code = {"|u1": 0x08, "|i1": 0x09, ">i2": 0x0B, ">i4": 0x0C, ">f4": 0x0D, ">f8": 0x0E}
    header = struct.pack(f">HBB{array.ndim}I", 0, code[array.dtype.str], array.ndim, *array.shape)
    return header + array.tobytes()


@pytest.mark.parametrize("stored", ["u1", "i1", ">i2", ">i4", ">f4", ">f8"])
def test_idx_rows_take_the_models_shape(echo, stored, tmp_path):
    values = (np.arange(24) * 5 - 9 * (stored != "u1")).astype(stored).reshape(4, 6)
    (file := tmp_path / "images").write_bytes(idx(values))
    sources = {"float32": f"a_float32={file}"}
    if stored == "u1":
        sources["float64"] = f"a_float64={file}:uint8+12"
    expected = torch.tensor(values.tolist()).view(4, 3, 2)
    assert_equal(echoed(echo, tmp_path, sources), converted(expected, sources))


@pytest.mark.parametrize("zip64_limit", [zipfile.ZIP64_LIMIT, 16])
def test_npz(echo, zip64_limit, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_limit)
    values, file = np.arange(24, dtype="f4").reshape(4, 3, 2), tmp_path / "arrays.npz"
    turned = np.asfortranarray(values.astype(">i2"))
    np.savez(
        file, files=np.array([b"a.pkl"]), names=np.array([None]), a_float32=values, a_int64=turned
    )
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("notes.txt", "other members may be compressed")
        archive.comment = b"a comment"
    sources = dict.fromkeys(["float32", "int64"], file)
    assert_equal(echoed(echo, tmp_path, sources), converted(torch.tensor(values), sources))


@pytest.mark.parametrize("start", [b"\x80\x02", b"\xff\xfe", b"\0\0\x08\x01", b"{", b"333?" * 24])
def test_raw_numbers_that_begin_like_a_format(echo, start, tmp_path):
    contents = start + np.ones(24, "f4").tobytes()[len(start) :]
    (file := tmp_path / "numbers.gz").write_bytes(contents)
    got = echoed(echo, tmp_path, {"float32": f"a_float32={file}:float32"})["float32"]
    assert got.numpy().tobytes() == contents


def test_advice_is_python_that_keeps_the_data(echo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.arange(24.0).reshape(4, 3, 2)
    np.savez_compressed(packed := 'a"+\\\n.npz', a_float32=np.asfortranarray(values))
    said = refused(["compressed"], *echo_command(echo, tmp_path, {"float32": packed})).stderr
    exec(said.partition("in Python: ")[2], {"numpy": np})
    assert (
        echoed(echo, tmp_path, {"float32": "converted.npz"})["float32"].tolist() == values.tolist()
    )

    for text, encoding in [
        ('a;b;kind\n1;2.5;"dog; big"\n3;-4;cat #1\n', "utf-8"),
        ("sep=;\r\na;b;kind;\r\n1;2,5;dog;\r\n;;;\r\n  \r\n3;-4;cat;\r\n", "utf-8-sig"),
        ("a\tb\tkind\n1\t2.5\tdog\n3\t-4\tcaf\xe9\n", "utf-16"),
        ('a, b, kind\n1, 2.5, "dog, big"\n3, -4, cat \n', "utf-8"),
    ]:
        Path("table.csv").write_bytes(text.encode(encoding))
        said = refused(["CSV"], *echo_command(echo, tmp_path, {"float32": "table.csv"})).stderr
        exec(said.partition("in Python: ")[2], {})
        arrays = {name: array.tolist() for name, array in np.load("converted.npz").items()}
        assert arrays == {"a_bool": [[1, 2.5], [3, -4]], "a_complex64": [1, 0]}

    lines = said.partition("in Python: ")[2]
    exec(lines.replace("classes = []", "classes = ['bird', 'cat', 'dog, big']"), {})
    assert np.load("converted.npz")["a_complex64"].tolist() == [2, 1]


def test_raw_views_of_one_file_hold_equal_rows(echo, tmp_path):
    np.arange(36, dtype="<u2").tofile(file := tmp_path / "tokens.bin")
    sources = {"int32": f"a_int32={file}:uint16", "int64": f"a_int64={file}:uint16+1"}
    first = torch.arange(30).view(5, 3, 2)
    assert_equal(echoed(echo, tmp_path, sources, 5), {"int32": first.int(), "int64": first + 1})


def safetensors(header, data=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape=(4, 3, 2), dtype="F32", offsets=(0, 96)):
    return {"a_float32": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}


def test_a_header_with_escapes_before_misaligned_data(echo, tmp_path):
    values = torch.arange(24.0).view(4, 3, 2)
    header = json.dumps(entry() | {"__metadata__": {"by": '"é😀\\'}}).replace("a_", "\\u0061_")
    header += " " * ((1 - len(header)) % 4)
    (file := tmp_path / "lr=0.1").write_bytes(safetensors(header, values.numpy().tobytes()))
    assert_equal(echoed(echo, tmp_path, {"float32": file})["float32"], values)


@pytest.mark.parametrize(
    ("dtype", "value", "words"),
    [
        ("uint8", torch.tensor(256), ["256", "out of range", "uint8"]),
        ("uint8", torch.tensor(-1), ["-1", "out of range"]),
        ("int32", torch.tensor(2**31), ["2147483648", "out of range"]),
        ("int64", torch.tensor(2.0**63), ["out of range"]),
        ("int64", torch.tensor(2**63, dtype=torch.uint64), ["9223372036854775808"]),
        ("int64", torch.tensor(2.5), ["2.5", "not a whole number"]),
        ("int32", torch.tensor(torch.nan), ["nan", "not a whole number"]),
    ],
)
def test_a_value_that_does_not_fit(echo, dtype, value, words, tmp_path):
    values = torch.zeros(400, 3, 2, dtype=value.dtype)
    values[321, 2, 1] = value
    file = saved({f"a_{dtype}": values}, tmp_path)
    command = echo_command(echo, tmp_path, {dtype: file}, 400)
    refused([file, f"`a_{dtype}`", "row 321", *words], *command)
    assert not (tmp_path / "out").exists()


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("images/0.png", "")


def npy(array):
    return lambda path: np.save(path, array)


def raw(contents):
    return lambda path: path.write_bytes(contents)


ROWS, BODY, NAMED = np.zeros((4, 3, 2), "f4"), bytes(96), "a_float32={}"
IMAGES = np.zeros((4, 6), "u1")
TWICE = json.dumps(entry())[:-1] + ", " + json.dumps(entry())[1:]
WRONG_FILES = {
    "pickle.pt": (lambda p: torch.save({}, p), "{}", ["PyTorch pickle", "torch.load("]),
    "old.pth": (
        lambda p: torch.save({}, p, _use_new_zipfile_serialization=False),
        NAMED,
        ["PyTorch pickle"],
    ),
    "arrays.npz": (lambda p: np.savez(p, x=ROWS), NAMED, [".npz", "numpy.load("]),
    "as_raw.npz": (lambda p: np.savez(p, x=ROWS), NAMED + ":uint8", [".npz", "numpy.load("]),
    "cut.npz": (raw(b"PK\3\4" + bytes(22) + b"\5\0\0\0x.npy"), "{}", ["cut short"]),
    "cut.idx": (raw(idx(IMAGES)[:-1]), NAMED, ["cut short", "[4, 6]"]),
    "wide.idx": (raw(idx(IMAGES.reshape(2, 12))), NAMED, ["[2, 12]"]),
    "idx.bin": (raw(idx(IMAGES)), NAMED + ":uint8", ["an IDX file"]),
    "half_skipped.bin": (raw(idx(IMAGES)), NAMED + ":uint8+6", ["an IDX file"]),
    "gzip.bin": (raw(gzip.compress(BODY)), NAMED + ":uint8", ["gzip", "unpack"]),
    "pickle.bin": (lambda p: torch.save({}, p), NAMED + ":uint8", ["pickle"]),
    "tensors.bin": (raw(safetensors(entry(), BODY)), NAMED + ":uint8", ["safetensors"]),
    "numbers.bin": (raw(b"1.5\n2.5\n" * 12), NAMED + ":float32", ["text"]),
    "wide_text.bin": (
        raw("1.5\n2.5\n".encode("utf-16") + b"1\0" * 39),
        NAMED + ":float32",
        ["text"],
    ),
    "part_row.bin": (raw(bytes(100)), NAMED + ":float32", ["25 numbers", "whole rows"]),
    "table.csv": (raw(b"a,b\r\n1,2\r\n"), "{}", ["CSV", "numpy.savez("]),
    "as_raw.csv": (raw(b"1,2\n3,4\n"), NAMED + ":float32", ["CSV"]),
    "images.zip": (zipped, "{}", ["unpack"]),
    "pointer": (raw(b"version https://git-lfs.example/v1\n"), "{}", ["git lfs pull"]),
    "unnamed.npy": (npy(ROWS), "{}", ["--data NAME="]),
    "as_raw.npy": (npy(ROWS), NAMED + ":float32", [".npy"]),
    "misnamed.npy": (npy(ROWS), "float={}", ["no input or target `float`", "`a_float32`"]),
    "objects.npy": (npy(ROWS.astype(object)), NAMED, ["Python objects"]),
    "records.npy": (npy(np.zeros(4, [("x", "f4")])), NAMED, ["records"]),
    "complex.npy": (npy(ROWS.astype("c8")), NAMED, ["complex64", "float32"]),
    "flat.npy": (npy(ROWS.reshape(4, 6)), NAMED, ["[4, 6]", "[2, 3, 2]"]),
    "longer.npy": (npy(np.zeros((6, 3, 2))), NAMED, ["3 batches", "2 batches"]),
    "no_rows.npy": (npy(ROWS[:0]), NAMED, ["no rows"]),
    "untyped.bin": (raw(BODY), NAMED, [":uint16"]),
    "mistyped.bin": (raw(BODY), NAMED + ":u16", ["`u16`", "uint16"]),
    "ragged.bin": (raw(bytes(97)), NAMED + ":float32", ["97 bytes"]),
    "skipped.bin": (raw(BODY), NAMED + ":float32+24", ["too few"]),
    "empty": (raw(b""), "{}", ["is empty"]),
    "absent": (lambda _: None, "{}", ["No such file"]),
    "folder": (Path.mkdir, "{}", ["a folder"]),
    "named": (raw(safetensors(entry(), BODY)), NAMED, ["without a name"]),
    "other_names": (lambda p: saved({"x": torch.ones(1)}, p.parent).rename(p), "{}", ["has `x`"]),
    "short": (raw(safetensors(entry(), BODY[1:])), "{}", ["cut short", "1 byte"]),
    "lying": (raw(safetensors(entry(offsets=(0, 8)), BODY)), "{}", ["damaged", "8 bytes"]),
    "huge": (raw(safetensors(entry((2**62, 4), offsets=(0, 0)))), "{}", ["damaged"]),
    "four_bits": (raw(safetensors(entry(dtype="F4"), BODY)), "{}", ["`F4`"]),
    "twice": (raw(safetensors(TWICE, BODY)), "{}", ["`a_float32` twice"]),
    "not_json": (raw(safetensors('{"a": [')), "{}", ["damaged", "byte 14"]),
}


@pytest.mark.parametrize("name", WRONG_FILES)
def test_a_wrong_file(echo, name, tmp_path):
    make, source, words = WRONG_FILES[name]
    make(file := tmp_path / name)
    refused([file, *words], *echo_command(echo, tmp_path, {"float32": source.format(file)}))


def test_a_tensor_given_twice(echo, tmp_path):
    again = saved({"a_bool": torch.zeros(4, 3, 2)}, tmp_path)
    refused(
        ["`a_bool` has 8 rows", "further shard"], *echo_command(echo, tmp_path, {}), "--data", again
    )


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    """Its loss spells out the batch's rows in base 100, if each has its own pair and offset."""
    inputs = {
        "row": {"shape": ["batch"], "dtype": "float64"},
        "pair": {"shape": ["2 * batch"], "dtype": "int64"},
        "offset": {"shape": [1], "dtype": "float64"},
    }
    forward = [
        "wrong = (pair.view(-1, 2) != row[:, None]).any(1)",
        "return torch.where(wrong, math.nan, row) + offset + 0 * self.w",
    ]
    doc = description(
        inputs,
        forward,
        {"parameters": {"w": "torch.zeros(1)"}},
        consts={"batch": 4},
        sizes={"batch": [3, 6]},
        loss="(output * 100 ** torch.arange(batch)).sum()",
        metrics={"mean": "output.mean()", "rows": "output.max() * 0 + batch"},
        optimizers=[{"type": "SGD", "lr": 0.1}],
    )
    return build(doc, tmp_path_factory.mktemp("tally"))


def numbered(folder, rows):
    row = torch.arange(rows)
    data = {"row": row, "pair": row.repeat_interleave(2), "offset": torch.ones(1)}
    return ["--data", saved(data, folder), "--weights", saved({"w": torch.zeros(1)}, folder, "w")]


def batches(binary, folder, rows, *flags):
    done = run(binary, "train", *numbered(folder, rows), "--log", folder / "log", *flags)
    digits = [int(line["loss"]) for line in lines(folder / "log")]
    return [[loss // 100**i % 100 - 1 for i in range(4)] for loss in digits], done.stderr


@pytest.mark.numeric
def test_batches_come_in_order_and_start_over(tally, tmp_path):
    seen, said = batches(tally, tmp_path, 10, "--steps", 5)
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2 + [[0, 1, 2, 3]]
    assert "leaving out a last short batch of 2 rows" in said
    assert len(batches(tally, tmp_path, 10)[0]) == 2
    assert len(batches(tally, tmp_path, 10, "--epochs", 3)[0]) == 6
    refused(["3 rows, fewer than a batch of 4"], tally, "train", *numbered(tmp_path, 3))


@pytest.mark.numeric
def test_shuffling_moves_rows_together_and_afresh(tally, tmp_path):
    seen = np.array(batches(tally, tmp_path, 42, "--shuffle", "--epochs", 4)[0]).reshape(4, 40)
    assert [len(set(epoch)) for epoch in seen] == [40] * 4
    assert len({tuple(epoch) for epoch in seen}) == 4
    assert set(seen.flat) == set(range(42)), "the same rows are left out of every epoch"
    other = batches(tally, tmp_path, 42, "--shuffle", "--seed", 1)[0]
    assert np.ravel(other).tolist() != seen[0].tolist()


def test_shuffling_favours_no_place(tally, tmp_path):
    seen = np.array(batches(tally, tmp_path, 12, "--shuffle", "--epochs", 3000)[0]).reshape(-1, 12)
    counts = np.array([np.bincount(place, minlength=12) for place in seen.T])
    assert ((counts - 250) ** 2 / 250).sum() < 200  # chi-squared, with 121 degrees of freedom


@pytest.mark.numeric
def test_sizes_take_the_largest_that_fits(tally, tmp_path):
    for rows, taken in {17: [6, 6, 5], 15: [6, 6, 3], 3: [3], 4: [4], 1: [1]}.items():
        report = json.loads(run(tally, "eval", *numbered(tmp_path, rows), "--json").stdout)
        assert report["mean"] == pytest.approx((rows + 1) / 2)
        assert report["rows"] == pytest.approx(sum(size**2 for size in taken) / rows)
        run(tally, "infer", *numbered(tmp_path, rows), "--out", tmp_path / "out")
        assert_equal(loaded(tmp_path / "out")["output"], torch.arange(rows).double() + 1)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Takes a quarter of a MiB in a batch."""
    doc = description(
        {"x": {"shape": [16, 4096]}},
        ["return (x * self.w).sum()"],
        {"parameters": {"w": "torch.ones(1)"}},
        loss="output",
        optimizers=[{"type": "SGD", "lr": 0.0}],
    )
    return build(doc, tmp_path_factory.mktemp("wide"))


@pytest.mark.numeric
def test_a_scalar_gives_one_element_a_batch(wide, tmp_path):
    x, out = torch.arange(96, dtype=torch.uint8)[:, None].expand(-1, 4096) // 16, tmp_path / "out"
    command = [wide, "infer", "--weights", saved({"w": torch.ones(1)}, tmp_path, "w"), "--out", out]
    run(*command, "--data", saved({"x": x}, tmp_path))
    assert_equal(loaded(out)["output"], torch.arange(6.0) * 16 * 4096)
    refused(["1 of 16 rows", "`sizes`"], *command, "--data", saved({"x": x[:17]}, tmp_path))
    run(wide, "train", "--data", saved({"x": x}, tmp_path), "--log", tmp_path / "log")
    assert [line["loss"] for line in lines(tmp_path / "log")] == loaded(out)["output"].tolist()


def anonymous_kib(command, log, steps):
    """Of a run that has done that many steps."""
    log.write_text("")
    with subprocess.Popen([*map(str, command), "--steps", "999999999", "--log", log]) as process:
        wait_for_a_line(log, process, steps)
        status = Path(f"/proc/{process.pid}/status").read_text()
        process.kill()
    return int(status.split("RssAnon:")[1].split()[0])


@pytest.mark.large
@pytest.mark.skipif(SANITIZED or DEVICE != "cpu", reason="about the memory of a CPU binary")
@pytest.mark.parametrize(("dtype", "flags"), [("float32", []), ("float16", ["--shuffle"])])
def test_four_gigabytes_take_no_more_memory(wide, dtype, flags, tmp_path):
    used = []
    for size in (4 << 20, 4 << 30):
        with (tmp_path / "sparse.bin").open("wb") as file:
            file.truncate(size)
        command = [wide, "train", "--data", f"x={file.name}:{dtype}", *flags]
        used.append(anonymous_kib(command, tmp_path / "log", 16 if flags else 1024))
    assert used[1] <= used[0] + 64
