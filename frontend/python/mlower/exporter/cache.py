"""
`cache`: a Transformers model that keeps its keys and values from one call to the next.

The trace gives the model a cache whose layers write into tensors of the largest length, which
become `state`. In eager mode, for the self-check, the model keeps a cache of its own as it always
does, so that the two share no code that could be wrong on both sides.
"""

import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake

from mlower.errors import ExportError
from mlower.exporter.calling import Convention, Tensors, flatten, unflatten
from mlower.exporter.interception import OneDevice
from mlower.exporter.literals import computed_dtype
from mlower.exporter.procedures import Entry
from mlower.exporter.sizes import Sizes
from mlower.exporter.snapshot import preserved
from mlower.exporter.source import quiet, raising_line

PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
MASK, DECODER = "attention_mask", "decoder_"


def read_number(tensor: torch.Tensor) -> Any:
    """Unlike the method, this is never answered from the tensor's initial value."""
    return torch.ops.aten.item.default(tensor)


def keyword_of(model: nn.Module) -> str:
    """Transformers has had two names for it, in the arguments and in the result."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def call_own(model: nn.Module, keywords: Mapping[str, Any], cache: Any = None) -> Any:
    return model(**{**keywords, "use_cache": True, keyword_of(model): cache})


def make_cache(keys: Sequence[Any], values: Sequence[Any], start: Any) -> Any:
    """A cache in these tensors, of which `start` positions are filled."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    class Layer(DynamicLayer):
        def __init__(self, *stores: torch.Tensor) -> None:
            super().__init__()
            self.stores, self.is_initialized = stores, True
            self.fill_to(start)

        def fill_to(self, end: Any) -> None:
            self.end = end
            self.keys, self.values = (store.narrow(2, 0, end) for store in self.stores)

        def get_seq_length(self) -> Any:
            return self.end

        def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
            for store, new in zip(self.stores, (key_states, value_states), strict=True):
                store.narrow(2, self.end, new.shape[2]).copy_(new)
            self.fill_to(self.end + key_states.shape[2])
            return self.keys, self.values

    cache = DynamicCache()
    cache.layers = [Layer(*pair) for pair in zip(keys, values, strict=True)]
    return cache


def stores_for(cache: Any, length: int | None) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Zeros for its keys and its values, at that many positions, or else at as many as it has."""
    layers = getattr(cache, "layers", None)
    if not layers or any(type(k).__name__ not in PLAIN_LAYERS or k.keys is None for k in layers):
        raise ExportError("`cache` needs a model whose layers all keep plain keys and values")

    def zeros(like: torch.Tensor) -> torch.Tensor:
        batch, heads, filled, width = like.shape
        return torch.zeros(batch, heads, length or filled, width, dtype=computed_dtype(like))

    return [zeros(layer.keys) for layer in layers], [zeros(layer.values) for layer in layers]


class Reference:
    """The calls since the start, on the model's own cache."""

    def __init__(self) -> None:
        self.source: dict[str, Any] = {}  # the encoder's inputs
        self.tokens: Tensors = {}  # the decoder's, joined
        self.cache: Any = None

    def forward(self, model: nn.Module, keywords: dict[str, Any], mask: str) -> Any:
        for name, new in flatten(keywords).items():
            self.tokens[name] = torch.cat([self.tokens.get(name, new[:, :0]), new], 1)
        whole_mask = {mask: self.tokens[mask]} if mask in self.tokens else {}
        result = call_own(model, self.source | keywords | whole_mask, self.cache)
        self.cache = result[keyword_of(model)]
        return result

    def rewind(self, model: nn.Module, position: int) -> None:
        self.tokens = {name: each[:, :position] for name, each in self.tokens.items()}
        self.cache = None
        if position:
            self.cache = call_own(model, self.source | self.tokens)[keyword_of(model)]


class Cache:
    """Its tensors are the description's `state`, under these names."""

    def __init__(
        self, model: nn.Module, length: int, examples: dict[str, Any], sizes: Sizes
    ) -> None:
        self.model, self.length, self.reference = model, length, Reference()
        self.has_encoder = bool(model.config.is_encoder_decoder)
        self.mask_name = DECODER + MASK if self.has_encoder else MASK
        tensors = flatten(examples)
        self.source_names = [k for k in tensors if self.has_encoder and not k.startswith(DECODER)]
        self.token_names = [name for name in tensors if name not in self.source_names]
        self.source_varies = any(name in sizes.axes for name in self.source_names)
        self.check_inputs(examples, sizes)

        shapes = sizes.shapes(tensors, sizes.largest)
        shapes |= {k: (shapes[k][0], 1, *shapes[k][2:]) for k in self.token_names}
        largest = {k: torch.ones(shapes[k], dtype=each.dtype) for k, each in tensors.items()}
        result = self.probe(unflatten(examples, largest))
        own = result.get(keyword_of(model))
        self.position = torch.zeros((), dtype=torch.int64)
        self.keys, self.values = stores_for(getattr(own, "self_attention_cache", own), length)
        self.mask = torch.zeros(len(self.keys[0]), length, dtype=torch.int64)
        if self.has_encoder:
            self.source_length = torch.zeros((), dtype=torch.int64)
            self.source_keys, self.source_values = stores_for(own.cross_attention_cache, None)
            self.source_mask = torch.zeros(shapes.get(MASK, ()), dtype=torch.int64)
            self.source_width = result["encoder_last_hidden_state"].shape[-1]

    def check_inputs(self, examples: Mapping[str, Any], sizes: Sizes) -> None:
        tokens = [examples.get(name) for name in self.token_names]
        if not tokens or not all(
            isinstance(each, torch.Tensor) and each.dim() > 1 for each in tokens
        ):
            name = "decoder_input_ids" if self.has_encoder else "input_ids"
            raise ExportError(f"`cache` needs `{name}` among the inputs, as [batch, length]")
        if varying := [name for name, axes in sizes.axes.items() if 0 in axes]:
            raise ExportError(
                f"a cache has a fixed batch; let only the length of `{varying[0]}` vary"
            )
        if (length := flatten(examples)[self.token_names[0]].shape[1]) > self.length:
            raise ExportError(f"the example has {length} positions, and `cache` only {self.length}")

    def probe(self, keywords: Mapping[str, Any]) -> Any:
        """One call in eager mode shows what the model keeps."""
        device = next(self.model.parameters()).device
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in keywords.items()}
        with quiet(), preserved([self.model], copies=lambda _: False), torch.no_grad():
            try:
                with OneDevice(device):
                    return call_own(self.model.eval(), moved | {"return_dict": True})
            except Exception as error:
                reason = f"the model fails with a cache: {type(error).__name__}: {error}"
                raise ExportError(reason.partition("\n")[0], raising_line(error)) from None

    def forward(self, keywords: dict[str, Any]) -> Any:
        first = keywords[self.token_names[0]]
        if not is_fake(first):
            return self.reference.forward(self.model, keywords, self.mask_name)
        start = read_number(self.position)
        end = start + first.shape[1]
        torch._check(start >= 0)
        torch._check(end <= self.length, lambda: f"the cache has only {self.length} positions")
        cache = make_cache(self.keys, self.values, start)
        if self.has_encoder:
            cache, keywords = self.with_source(cache, keywords)
        if torch.is_tensor(keywords.get(self.mask_name)):
            self.mask.narrow(1, start, first.shape[1]).copy_(keywords[self.mask_name])
            keywords[self.mask_name] = self.mask.narrow(1, 0, end)
        # Otherwise a mask makes Transformers copy the keys and values for each head of a group.
        with mock.patch.dict(os.environ, TRANSFORMERS_SDPA_FORCE_GQA="1"):
            result = call_own(self.model, keywords, cache)
        self.position.add_(first.shape[1])
        return result

    def with_source(self, cache: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The decoder needs only the shape of the encoder's result, beside the keys and values."""
        from transformers.cache_utils import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        batch, _, longest, _ = self.source_keys[0].shape
        filled = read_number(self.source_length)
        torch._check(filled >= 1, lambda: "run the entry `encode` before the decoder")
        torch._check(filled <= longest)
        length = filled if self.source_varies else longest
        given = {"encoder_outputs": BaseModelOutput(torch.zeros(batch, length, self.source_width))}
        if MASK in self.source_names:
            mask = self.source_mask
            given[MASK] = mask.narrow(1, 0, length) if self.source_varies else mask
        source = make_cache(self.source_keys, self.source_values, length)
        return EncoderDecoderCache(cache, source), keywords | given

    def encode(self, **source: torch.Tensor) -> None:
        """The decoder runs on one token, for the keys and values alone. The rest is dead code."""
        if not is_fake(next(iter(source.values()))):
            self.reference = Reference()
            self.reference.source = source
            return
        token = torch.zeros(len(self.mask), 1, dtype=torch.int64)
        result = call_own(self.model, source | {"decoder_input_ids": token, "return_dict": True})
        layers = result[keyword_of(self.model)].cross_attention_cache.layers
        length = layers[0].keys.shape[2]
        for layer, keys, values in zip(layers, self.source_keys, self.source_values, strict=True):
            keys.narrow(2, 0, length).copy_(layer.keys)
            values.narrow(2, 0, length).copy_(layer.values)
        if MASK in source:
            self.source_mask.narrow(1, 0, source[MASK].shape[1]).copy_(source[MASK])
        self.source_length.copy_(torch.scalar_tensor(length, dtype=torch.int64))
        self.position.zero_()

    def rewind(self, position: torch.Tensor) -> None:
        if not is_fake(position):
            self.reference.rewind(self.model, int(position))
            return
        wanted = read_number(position)
        is_filled = (wanted >= 0) & (wanted <= read_number(self.position))
        torch._check(is_filled, lambda: "`rewind` takes a position from 0 to the number filled")
        self.position.copy_(position[0])


@dataclasses.dataclass
class CachedConvention(Convention):
    cache: Cache = dataclasses.field(kw_only=True)

    def call(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Any:
        return self.cache.forward(unflatten(self.examples, tensors))


def add_cache(
    model: nn.Module, length: Any, convention: Convention, sizes: Sizes
) -> tuple[CachedConvention, dict[str, Entry]]:
    """How to call forward, and the entries that come with a cache."""
    if type(length) is not int or length < 1:
        raise ExportError(f"`cache` is a number of positions, not {length!r}")
    if not hasattr(getattr(model, "config", None), "is_encoder_decoder"):
        raise ExportError("`cache` needs a Transformers model; keep another's cache in buffers")
    cache = Cache(model, length, convention.examples, sizes)
    position = {"position": torch.zeros(1, dtype=torch.int64)}
    entries = {"rewind": Entry(position, 0, None, function=cache.rewind)}
    source = {name: convention.examples[name] for name in cache.source_names}
    if source:
        entries["encode"] = Entry(source, 0, None, function=cache.encode)
    examples = {k: v for k, v in convention.examples.items() if k not in source}
    return CachedConvention(examples, 0, convention.outputs, cache=cache), entries
