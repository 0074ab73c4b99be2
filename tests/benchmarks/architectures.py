"""Exports forty architectures of timm and Transformers in training, with the self-check on.

    python architectures.py [NAME...]

Each is tiny, has random weights, and keeps its dropout. The status is 1 if an export fails with
anything but an `ExportError`.
"""

import sys
import tempfile
import time
import traceback
from pathlib import Path

import mlower
import timm
import torch
import transformers
from timm import models as tm

ROWS, CLASSES, WORDS, LENGTH = 3, 5, 50, 8
PATCHES = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
STAGES = {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32), "drop_path_rate": 0.1}

# Each takes 32 x 32 images.
TIMM = {
    "beit": (tm.Beit, PATCHES | {"use_rel_pos_bias": True, "init_values": 0.1}),
    "byobnet": (timm.create_model, {"model_name": "test_byobnet"}),
    "cait": (tm.Cait, PATCHES | {"depth_token_only": 1}),
    "convit": (tm.ConVit, PATCHES | {"depth": 2, "local_up_to_layer": 1, "num_heads": 4}),
    "convmixer": (tm.ConvMixer, {"dim": 16, "depth": 1, "kernel_size": 3, "patch_size": 4}),
    "convnext_v2": (tm.ConvNeXt, STAGES | {"use_grn": True, "ls_init_value": None}),
    "densenet": (tm.DenseNet, {"growth_rate": 4, "block_config": (2, 1)}),
    "edgenext": (tm.EdgeNeXt, STAGES | {"heads": (2,) * 4, "global_block_counts": (0, 1, 0, 0)}),
    "eva": (tm.Eva, PATCHES | {"use_rot_pos_emb": True, "swiglu_mlp": True}),
    "focalnet": (tm.FocalNet, {"embed_dim": 8, "depths": (1, 1)}),
    "inception_next": (tm.MetaNeXt, STAGES),
    "levit": (tm.Levit, {"img_size": 32, "embed_dim": (16,), "key_dim": 4, "depth": (1,)}),
    "mambaout": (tm.mambaout.MambaOut, STAGES),
    "mlp_mixer": (tm.MlpMixer, {"img_size": 32, "patch_size": 8, "num_blocks": 1, "embed_dim": 16}),
    "nfnet": (timm.create_model, {"model_name": "test_nfnet"}),
    "poolformer": (tm.MetaFormer, STAGES),
    "pvt_v2": (tm.PyramidVisionTransformerV2, {
        "depths": (1, 1), "embed_dims": (8, 16), "num_heads": (1, 2), "sr_ratios": (2, 1),
        "mlp_ratios": (2, 2)}),
    "resnet_v2": (tm.ResNetV2, {"layers": (1, 1), "channels": (128, 128), "stem_chs": 32}),
    "sequencer": (tm.Sequencer2d, {
        "img_size": 32, "layers": (1,), "patch_sizes": (8,), "embed_dims": (16,),
        "hidden_sizes": (4,), "mlp_ratios": (2,)}),
    "xcit": (tm.Xcit, PATCHES | {"cls_attn_layers": 1}),
}  # fmt: skip

SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = SIZES | {"intermediate_size": 24, "pad_token_id": 0}
GROUPED = WIDE | {"num_key_value_heads": 1, "head_dim": 8}
BART = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}

# name: (the head, the configuration)
TRANSFORMERS = {
    "albert": ("MaskedLM", WIDE | {"embedding_size": 8}),
    "bart": ("Seq2SeqLM", BART | {"vocab_size": WORDS, "d_model": 16}),
    "bloom": ("CausalLM", SIZES),
    "deberta-v2": ("MaskedLM", WIDE | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "dinov2": ("ImageClassification", SIZES | {"image_size": 32, "patch_size": 8}),
    "electra": ("SequenceClassification", WIDE | {"embedding_size": 8}),
    "falcon": ("CausalLM", SIZES),
    "gemma2": ("CausalLM", GROUPED | {"sliding_window": 4}),
    "gpt_neox": ("CausalLM", WIDE),
    "gptj": ("CausalLM", SIZES | {"rotary_dim": 4}),
    "mamba": ("CausalLM", SIZES | {"state_size": 4}),
    "mistral": ("CausalLM", GROUPED | {"sliding_window": 4}),
    "mixtral": ("CausalLM", GROUPED | {"num_local_experts": 3}),
    "modernbert": ("MaskedLM", WIDE),
    "mpnet": ("SequenceClassification", WIDE | {"pad_token_id": 1}),
    "opt": ("CausalLM", SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "phi3": ("CausalLM", WIDE),
    "qwen3": ("CausalLM", GROUPED),
    "roberta": ("TokenClassification", WIDE),
    "segformer": ("ImageClassification", {
        "num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16],
        "num_attention_heads": [1, 2], "sr_ratios": [2, 1]}),
}  # fmt: skip


def from_timm(name):
    make, settings = TIMM[name]
    return make(num_classes=CLASSES, **settings), {
        "inputs": torch.randn(ROWS, 3, 32, 32),
        "targets": {"label": torch.randint(CLASSES, (ROWS,))},
        "loss": torch.nn.CrossEntropyLoss(),
    }


def from_transformers(name):
    """The model works out its own loss, from `labels`."""
    head, settings = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, num_labels=CLASSES, **settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    if head == "ImageClassification":
        inputs = {"pixel_values": torch.randn(ROWS, 3, 32, 32)}
    else:
        mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [5], [3]])
        inputs = {"input_ids": torch.randint(2, WORDS, mask.shape), "attention_mask": mask.long()}
    is_by_row = head in ("ImageClassification", "SequenceClassification")
    inputs["labels"] = torch.randint(CLASSES, (ROWS,) if is_by_row else (ROWS, LENGTH))
    return model, {"inputs": inputs, "outputs": ["loss", "logits"], "loss": "loss"}


def verdict(name, folder):
    torch.manual_seed(0)
    model, given = (from_timm if name in TIMM else from_transformers)(name)
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        mlower.export(model.train(), folder / f"{name}.json", optimizers=optimizer, **given)
    except mlower.ExportError as error:
        return "refused", f"\n{error}"
    except Exception:
        return "FAILED", f"\n{traceback.format_exc()}"
    return "exported", ""


def main():
    transformers.logging.set_verbosity_error()
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or [*TIMM, *TRANSFORMERS]:
            start = time.process_time()
            word, details = verdict(name, Path(folder))
            print(f"{name:16} {word:9} {time.process_time() - start:4.1f} s{details}", flush=True)
            verdicts.append(word)
    print(f"{verdicts.count('exported')} of {len(verdicts)} exported")
    return "FAILED" in verdicts


if __name__ == "__main__":
    sys.exit(main())
