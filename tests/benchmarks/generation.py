"""Times SmolLM2-135M, which is downloaded, beside llama.cpp with weights of the same type.

    python generation.py [--quantize bf16|int8] [--rounds N]

The row `prompt` has the time of 128 tokens in one call, and `decode` that of 64 more, one at a time,
through a cache of 2,048. Each side's logits are first compared with Transformers', by the mean KL
divergence. Let pip compile `llama-cpp-python` for this processor: a generic build is far slower.
"""

import argparse
import ctypes
import math
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp as llama
import mlower
import numpy as np
import torch
import transformers
from timing import SETTLING_SECONDS, conclude, report, seconds

NAME, THREADS = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.get_num_threads()
PROMPT, DECODED, CACHE = 128, 64, 2048
TEXT = """The lighthouse stood on a rock two miles from the shore, and for forty years one family
kept its lamp. Each evening the keeper climbed the stairs, trimmed the wick, wound the clockwork
that turned the lens, and wrote the wind and the weather in a book. Supplies came by boat once a
month when the sea allowed it. In winter it often did not, and the family lived on salted fish,
potatoes and whatever the hens would lay. The children learned to read from the old logs, and knew
the name of every ship that had passed since the tower was built. One night in November, during the
worst storm that anyone could remember, the clockwork stopped.""".replace("\n", " ")
# --quantize: (llama.cpp's type, the most that mlower's divergence may be)
TYPES = {None: ("ALL_F32", 1e-9), "bf16": ("MOSTLY_BF16", 2.5e-4), "int8": ("MOSTLY_Q8_0", 7e-3)}
MOST_PEER_DIVERGENCE = 2e-2
SILENCE = llama.llama_log_callback(lambda level, text, data: None)


def write_gguf(model, kind, folder):
    config, writer = model.config, gguf.GGUFWriter(folder / "plain.gguf", "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, rows in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            rows = rows.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), rows.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = llama.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType[kind]
    plain, converted = bytes(folder / "plain.gguf"), bytes(folder / f"{kind}.gguf")
    assert llama.llama_model_quantize(plain, converted, ctypes.byref(options)) == 0
    return converted


class LlamaCpp:
    """llama.cpp behind the calls of a handle."""

    def __init__(self, file, flash_attention):
        self.model = llama.llama_model_load_from_file(file, llama.llama_model_default_params())
        self.words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        options = llama.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = CACHE, flash_attention
        options.n_threads = options.n_threads_batch = THREADS
        self.context = llama.llama_init_from_model(self.model, options)

    def __call__(self, ids):
        tokens = (llama.llama_token * ids.size)(*ids[0].tolist())
        assert llama.llama_decode(self.context, llama.llama_batch_get_one(tokens, ids.size)) == 0
        logits = llama.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (1, 1, self.words))

    def reset(self):
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)


def start_mlower(model, prompt, quantize, file):
    inputs = {"input_ids": prompt, "logits_to_keep": 1}
    shapes = {"input_ids": {1: torch.export.Dim("length", min=1, max=512)}, "logits_to_keep": None}
    mlower.export(model, file, inputs, outputs=["logits"], cache=CACHE, dynamic_shapes=shapes)
    return mlower.load(file, quantize=quantize, threads=THREADS)


def divergence(net, calls, expected):
    got = torch.cat([torch.tensor(net(ids))[0] for ids in calls]).double().log_softmax(1)
    net.reset()
    return (expected.exp() * (expected - got)).sum(1).mean().item()


def best_times(nets, calls, rounds):
    """For each row, each side's best time, over alternating rounds."""
    parts = {"prompt": calls[:1], "decode": calls[1:]}
    best = {row: dict.fromkeys(nets, math.inf) for row in parts}
    for _ in range(rounds):
        for name, net in nets.items():
            time.sleep(SETTLING_SECONDS)
            for _ in ("cold", "warm"):
                for row, part in parts.items():
                    best[row][name] = min(best[row][name], sum(seconds(net, ids) for ids in part))
                net.reset()
    return best


def race(args, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer(TEXT, return_tensors="pt").input_ids[:, :PROMPT]
    tokens = model.generate(prompt, do_sample=False, min_new_tokens=DECODED, max_new_tokens=DECODED)
    calls = [ids.numpy() for ids in tokens.split([PROMPT] + [1] * DECODED, dim=1)]
    expected = model(tokens).logits[0, PROMPT - 1 :].detach().double().log_softmax(1)
    kind, bound = TYPES[args.quantize]
    llama.llama_log_set(SILENCE, None)
    llama.llama_backend_init()
    file = write_gguf(model, kind, folder)
    nets = {
        "llama.cpp": LlamaCpp(file, 0),
        "llama.cpp flash": LlamaCpp(file, 1),
        "mlower": start_mlower(model, prompt, args.quantize, folder / "net.json"),
    }
    for name, net in nets.items():
        found = divergence(net, calls, expected)
        print(f"{name}'s divergence is {found:.2g}")
        assert found < (bound if name == "mlower" else MOST_PEER_DIVERGENCE)
    conclude([report(row, times) for row, times in best_times(nets, calls, args.rounds).items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quantize", choices=["bf16", "int8"])
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        race(parser.parse_args(), Path(folder))
