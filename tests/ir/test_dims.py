"""Sizes that vary: what the compiler proves of them, and their text form."""

from mistakes import between
from support import MLOWER, run, write


def test_proofs_hold_at_every_size():
    composed = run(MLOWER.parent / "random_dims", 1, 100).stdout.split()[0]
    assert int(composed) > 200


def test_sizes_and_guards_are_read_back(tmp_path):
    doc = between(
        "if h.sum() > 0 and batch > 2:",
        "    h = h + h[h > 0].sum() * h[: batch // 2].mean()",
        "assert batch != 5",
        consts={"batch": 8},
        sizes={"batch": {"max": 9}},
        inputs={"x": {"shape": ["batch", 4]}},
        targets={"y": {"shape": ["batch"], "dtype": "int64"}},
    )
    text = run(MLOWER, "dump", write(doc, tmp_path), "--after", "simplify").stdout
    assert all(word in text for word in ("size [1..8..9]", "symbol u1", "require", " if=", "merge"))
    (tmp_path / "p.ir").write_text(text)
    again = run(MLOWER, "opt", tmp_path / "p.ir", "--passes", "simplify").stdout
    # The terms of a sum may come back in another order.
    assert [sorted(line) for line in again.splitlines()] == [
        sorted(line) for line in text.splitlines()
    ]
