"""A mistake in a call of an operation or a layer gets one diagnostic, in the caller's terms."""

import json

import pytest
from operation_cases import describe
from reference import Reference
from support import MLOWER, attempt, write

# For each code: a case as test_operations.py has them, and words of the message or the help.
REJECTED = {
    "shape-mismatch": [
        ("a + m", "[5, 7]"),
        ("a > m", "[7, 4]"),
        ("a @ b", "cannot multiply shapes [5, 7] and [5, 7]"),
        ("t @ u[:2]", "[2]"),
        ("torch.mm(t, m)", "does not broadcast"),
        ("a.view(3, -1)", "35 elements"),
        ("a.T.view(-1)", ".reshape("),
        ("a.expand(4, 7)", "cannot expand shape [5, 7] to [4, 7]"),
        ("t.permute(0, 1)", "each dim"),
        ("a.unflatten(1, (2, -1))", "dim 1"),
        ("a.split([3, 3], 1)", "into [3, 3]"),
        ("torch.cat([a, m])", "along dim 0"),
        ("torch.cat([one, one])", "torch.stack"),
        ("torch.stack([a, col])", "one shape"),
        ("a[:0].amax(0)", "no elements"),
        ("a.topk(8)", "k = 8"),
        ("a.gather(0, idx)", "index of shape [5]"),
        ("a.scatter(0, ids, col)", "`src`"),
        ("a.index_add(1, idx, b)", "[5, 5]"),
        ("torch.einsum('ij,ij', a, m)", "subscript 'i'"),
        ("torch.einsum('ijk', a)", "[5, 7]"),
        ("F.pad(a, (7, 0), 'reflect')", "by 7"),
        ("F.pad(a, (-9, 0))", "crops more"),
        ("F.conv2d(img[:, :3], kernel)", "4 input channels"),
        ("F.conv2d(img, kernel, dilation=9)", "window of [19, 10]"),
        ("F.max_pool2d(img, 10)", "window"),
        ("F.layer_norm(t, [5])", "ends in [5]"),
        ("F.batch_norm(a[:1], None, None, training=True)", "more than one value"),
        ("F.interpolate(t, 4, mode='bilinear')", "4 dimensions"),
        ("F.cross_entropy(t, ids[:3, :5])", "classes go on dim 1"),
        ("F.binary_cross_entropy(prob[:, :1], pos[:, 0])", "[5, 1]"),
        ("F.scaled_dot_product_attention(t, u, u)", "keys [3, 7, 4]"),
        ('{"type": "LSTM", "input_size": 8, "hidden_size": 2} ;; f(t)', "8 features"),
        ('{"type": "GRU", "input_size": 7, "hidden_size": 7} ;; f(t, t)', "[1, 5, 7]"),
        ('{"type": "BatchNorm2d", "num_features": 3} ;; f(img)', "3 channels"),
        ('{"type": "MultiheadAttention", "embed_dim": 8, "num_heads": 2} ;; f(seq, seq, seq, attn_mask=mask)', "[3, 3]"),
    ],
    "dtype-mismatch": [
        ("mask - mask", "`~`"),
        ("a & b", "float32"),
        ("ids.mean()", ".float()"),
        ("ids.softmax(0)", "int64"),
        ("ids.add(ids, alpha=0.5)", "0.5"),
        ("a @ m.double()", "float64"),
        ("a.masked_fill(ids, 0)", ".bool()"),
        ("torch.where(a, a, b)", "bool condition"),
        ("F.embedding(a, b)", ".long()"),
        ("F.cross_entropy(a, col[:, 0])", ".long()"),
        ("torch.rand_like(ids)", "randint"),
    ],
    "bad-argument": [
        ("a.clamp()", "`min`"),
        ("ids ** -1", "power -1"),
        ("ids // 0", "by zero"),
        ("a.view(-1, -1)", "one -1"),
        ("torch.arange(5, 0)", "from 5 to 0"),
        ("torch.einsum('ij->k', a)", "'k'"),
        ("torch.einsum('i-j', a)", "`-j`"),
        ("ids.masked_fill(mask, -math.inf)", "int64"),
        ("F.dropout(a, 2)", "from 0 to 1"),
        ("F.conv2d(img, kernel, stride=0)", "`stride`"),
        ("F.max_pool2d(img, 2, padding=2)", "half the kernel"),
        ("F.interpolate(img)", "`scale_factor`"),
        ("F.mse_loss(a, b, reduction='avg')", "'mean'"),
        ('{"type": "MultiheadAttention", "embed_dim": 8, "num_heads": 3} ;; seq', "`num_heads`"),
    ],
    "index-out-of-range": [
        ("a.narrow(1, 5, 3)", "dim 1"),
        ("a.select(0, 5)", "index 5"),
        ("F.embedding(ids, a, 5)", "`padding_idx`"),
    ],
}  # fmt: skip

# PyTorch runs these.
REFUSED = {
    "data-dependent": [
        ("F.one_hot(idx)", "num_classes"),
        ("idx.bincount()", "minlength"),
        ("a.repeat_interleave(idx, 0)", "output_size"),
    ],
    "unsupported": [
        ("F.embedding(ids, a, max_norm=1)", "max_norm"),
        ("torch.linalg.norm(a, 2)", "order 2"),
        ("torch.complex(a, b).asin()", "complex"),
        ("a.view(torch.int32)", "dtype"),
    ],
    "loss-broadcast": [
        ("F.l1_loss(col, col[:, 0])", "[5, 5]"),
        ("F.huber_loss(a, row)", "expand_as"),
        ("F.kl_div(a, pos[0])", "[7]"),
    ],
    "loss-input": [
        ("F.cross_entropy(a.sigmoid().T.double().T, idx)", "sigmoid"),
        ("F.binary_cross_entropy_with_logits(a.sigmoid(), prob)", "logits"),
        ("F.kl_div(a.softmax(1), prob)", "log_softmax"),
    ],
}


def rows(table):
    return [pytest.param(code, *row, id=row[0]) for code in table for row in table[code]]


def run_in_pytorch(doc):
    reference = Reference(doc)
    return reference.model(**reference.batch(reference.sample(1), 0))


def check(line, folder, *flags):
    doc = describe({"case": line})
    done = attempt(MLOWER, "check", write(doc, folder), "--diagnostics", "json", *flags)
    return doc, json.loads(done.stdout)


def diagnosed(code, line, words, folder):
    doc, (found,) = check(line, folder)
    assert found["code"] == code, found
    assert words in f"{found['message']} {found['help']}"
    return doc


@pytest.mark.parametrize(("code", "line", "words"), rows(REJECTED))
def test_rejected_as_by_pytorch(code, line, words, tmp_path):
    doc = diagnosed(code, line, words, tmp_path)
    with pytest.raises((AssertionError, IndexError, RuntimeError, ValueError)):
        run_in_pytorch(doc)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("code", "line", "words"), rows(REFUSED))
def test_refused_by_mlower_alone(code, line, words, tmp_path):
    run_in_pytorch(diagnosed(code, line, words, tmp_path))


def test_loss_broadcast_can_be_allowed(tmp_path):
    assert check("F.mse_loss(a, row)", tmp_path, "--allow", "loss-broadcast")[1] == []
