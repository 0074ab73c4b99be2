"""Generates text with a pretrained model and a key-value cache: from Python, and then from C.

    pip install . transformers
    python examples/generate/generate.py "The lighthouse stood" [--model NAME] [--tokens N]

Python is only the C program's tokenizer: `generated/generate` runs without it.
"""

import argparse
import subprocess
from pathlib import Path

import mlower
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LONGEST_PROMPT, CACHE = 256, 1024


def export(name: str, example: list[int], path: Path) -> None:
    mlower.export(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        path,
        inputs={"input_ids": torch.tensor([example]), "logits_to_keep": 1},
        outputs=["logits"],
        dynamic_shapes={"input_ids": {1: torch.export.Dim("length", min=1, max=LONGEST_PROMPT)}},
        cache=CACHE,
    )


def from_python(path: Path, prompt: list[int], count: int) -> list[int]:
    """The first call takes the whole prompt, and each later one only the newest token."""
    tokens: list[int] = []
    with mlower.load(path) as net:
        for _ in range(count):
            tokens.append(int(net([tokens[-1:] or prompt]).argmax()))
    return tokens


def from_c(folder: Path, prompt: list[int], count: int) -> list[int]:
    source = str(Path(__file__).with_name("generate.c").resolve())
    for command in (
        ["mlower", "build", "decoder.json", "--emit", "lib", "-o", "libdecoder.a"],
        ["cc", "-O2", "-I.", source, "libdecoder.a", "-pthread", "-lm", "-ldl", "-o", "generate"],
    ):
        print("$", *command, flush=True)
        subprocess.run(command, cwd=folder, check=True)
    command = ["./generate", "decoder.safetensors", str(count), *map(str, prompt)]
    print("$", *command, flush=True)
    return [int(word) for word in subprocess.check_output(command, cwd=folder).split()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Continues a text, with the likeliest tokens.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--folder", type=Path, default=Path("generated"))
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(options.prompt)
    if not 0 < len(prompt) <= LONGEST_PROMPT:
        parser.error(f"the prompt has {len(prompt)} tokens, and must have 1 to {LONGEST_PROMPT}")
    if not 0 < options.tokens <= CACHE - len(prompt):
        parser.error(f"--tokens must be from 1 to {CACHE - len(prompt)} after this prompt")

    options.folder.mkdir(exist_ok=True)
    path = options.folder / "decoder.json"
    export(options.model, prompt, path)
    print("Python:", tokenizer.decode(prompt + from_python(path, prompt, options.tokens)))
    print("C:", tokenizer.decode(prompt + from_c(options.folder, prompt, options.tokens)))


if __name__ == "__main__":
    main()
