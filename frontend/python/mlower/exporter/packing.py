"""
Packed sequences, of which the tracer cannot tell the shapes.

A `PackedSequence` has its usual tensors, which a mask selects from the padded batch. Each also
remembers what it was selected from. A recurrent layer runs on that, with the lengths, so the
selection is dead code unless the model reads `.data` itself.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn.utils.rnn import PackedSequence

from mlower.errors import ExportError
from mlower.exporter.conversions import TORCH_CHECK
from mlower.exporter.source import current_line
from mlower.exporter.substitutes import Handlers, call_recurrent
from mlower.exporter.watching import Watcher

LENGTHS, PADDED = "_mlower_lengths", "_mlower_padded"  # attributes of `batch_sizes` and of `data`


def inside(lengths: Tensor, steps: Any) -> Tensor:
    """As [time, batch], whether a sequence lasts that long."""
    return torch.arange(steps)[:, None] < lengths


def select(padded: Tensor, lengths: Tensor) -> Tensor:
    data = padded[inside(lengths, padded.shape[0])]
    vars(data)[PADDED] = padded, padded._version, data._version
    return data


def unpack(data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The batch as [time, batch, ...] with anything for padding, and the lengths."""
    if LENGTHS not in vars(batch_sizes):
        reason = "mlower follows only a sequence that is packed while the model runs"
        raise ExportError(f"{reason}; pass it padded, with its lengths", current_line())
    lengths, steps = vars(batch_sizes)[LENGTHS]
    padded, *versions = vars(data).get(PADDED, [None])
    if padded is None or versions != [padded._version, data._version]:
        padded = data.new_zeros(steps, lengths.shape[0], *data.shape[1:])
        padded[inside(lengths, steps)] = data
    return padded, lengths


def pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded, lengths = padded.transpose(0, 1) if batch_first else padded, lengths.clone()
    steps = padded.shape[0]
    is_sorted = (lengths == lengths.cummin(0).values).all()
    torch._assert_async(is_sorted, "`lengths` must be sorted, longest first, for `enforce_sorted`")
    fit = ((lengths > 0) & (lengths <= steps)).all()
    torch._assert_async(fit, "the `lengths` of a packed sequence must be from 1 to its padded one")
    longest = lengths.max().clamp(1, steps).item()
    TORCH_CHECK(longest >= 1)  # for the tracer alone, as the compiler knows what `clamp` gives
    TORCH_CHECK(longest <= steps)
    batch_sizes = inside(lengths, steps).sum(1).narrow(0, 0, longest)
    vars(batch_sizes)[LENGTHS] = lengths, steps
    return select(padded, lengths), batch_sizes


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: Any
) -> tuple[Tensor, Tensor]:
    padded, lengths = unpack(data, batch_sizes)
    if free_unbacked_symbols(total_length):
        padded = padded.narrow(0, 0, total_length)
    elif not statically_known_true(total_length == padded.shape[0]):
        padded = pad_to(padded, total_length, 0)
    mask = inside(lengths, padded.shape[0])
    padded = padded.masked_fill(~mask[(..., *[None] * (data.dim() - 1))], padding)
    return padded.transpose(0, 1) if batch_first else padded, lengths.clone()


def pad_to(sequence: Tensor, length: Any, padding: float, side: str = "right") -> Tensor:
    extra = length - sequence.shape[0]
    ends = [0, extra] if side == "right" else [extra, 0]
    return F.pad(sequence, [0, 0] * (sequence.dim() - 1) + ends, value=padding)


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool, padding: float, side: str = "right"
) -> Tensor:
    longest = functools.reduce(torch.sym_max, (each.shape[0] for each in sequences))
    padded = [pad_to(each, longest, padding, side) for each in sequences]
    return torch.stack(padded, 0 if batch_first else 1)


def first_state(layer: Any, x: Tensor) -> Any:
    lead = (layer.num_layers * (1 + layer.bidirectional), x.shape[1])
    hidden = x.new_zeros(*lead, layer.proj_size or layer.hidden_size)
    return (hidden, x.new_zeros(*lead, layer.hidden_size)) if layer.mode == "LSTM" else hidden


def run_packed(watcher: Watcher, layer: Any, packed: PackedSequence, hx: Any) -> tuple[Any, Any]:
    x, lengths = unpack(packed.data, packed.batch_sizes)
    hx = first_state(layer, x) if hx is None else layer.permute_hidden(hx, packed.sorted_indices)
    layer._update_flat_weights()
    output, *last = call_recurrent(
        watcher,
        layer.mode.lower(),
        *(x, hx, layer._flat_weights, layer.bias, layer.num_layers, layer.dropout),
        *(layer.training, layer.bidirectional, False),
        lengths=lengths,
    )
    state = layer.permute_hidden(tuple(last) if last[1:] else last[0], packed.unsorted_indices)
    return packed._replace(data=select(output, lengths)), state


@contextlib.contextmanager
def taking_packed_sequences(watcher: Watcher) -> Iterator[None]:
    """Meanwhile, the recurrent layers do."""

    def replacement(original: Any) -> Any:
        def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
            is_packed = isinstance(input, PackedSequence)
            return run_packed(watcher, self, input, hx) if is_packed else original(self, input, hx)

        return forward

    with contextlib.ExitStack() as stack:
        for kind in (nn.RNN, nn.LSTM, nn.GRU):
            stack.enter_context(mock.patch.object(kind, "forward", replacement(kind.forward)))
        yield


PACKING: Handlers = {
    torch._pack_padded_sequence: pack,
    torch._pad_packed_sequence: pad,
    torch._C._nn.pad_sequence: pad_sequence,
}
