"""Fine-tunes distilgpt2 on a text file with mlower, then lets Transformers write in its style.

    pip install . transformers
    python examples/finetune/finetune.py TEXT_FILE [--steps N] [--device cuda]

Only the first and the last part need Python. The training in between is one small binary.
"""

import argparse
import subprocess
from pathlib import Path

import mlower
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, BATCH, LENGTH = "distilbert/distilgpt2", 4, 128


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", default="100")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=Path("finetuned"))
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    options.folder.mkdir(exist_ok=True)

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) <= BATCH * LENGTH:
        parser.error(f"the text has {len(tokens)} tokens, and a step takes {BATCH * LENGTH + 1}")
    # Whole batches, and one more token for the last to predict.
    count = (len(tokens) - 1) // (BATCH * LENGTH) * (BATCH * LENGTH)
    tokens[: count + 1].numpy().astype("<u2").tofile(options.folder / "tokens.bin")

    model = AutoModelForCausalLM.from_pretrained(NAME)
    example = tokens[: BATCH * LENGTH].view(BATCH, LENGTH)
    mlower.export(
        model,
        options.folder / "gpt.json",
        inputs={"input_ids": example},
        outputs=["logits"],
        targets={"next_ids": example},
        loss="F.cross_entropy(logits.flatten(0, 1), next_ids.flatten())",
        optimizers=[torch.optim.AdamW(model.parameters(), lr=5e-5)],
    )

    build = ["mlower", "build", "gpt.json", "--device", options.device]
    train = ["./gpt", "train", "--weights", "gpt.safetensors", "--steps", options.steps]
    train += ["--data", "input_ids=tokens.bin:uint16", "--data", "next_ids=tokens.bin:uint16+1"]
    for command in (build, [*train, "--shuffle", "--save", "tuned.safetensors"]):
        print("$", *command, flush=True)
        subprocess.run(command, cwd=options.folder, check=True)

    model.load_state_dict(load_file(options.folder / "tuned.safetensors"))
    written = model.generate(example[:1, :8], max_new_tokens=40, do_sample=True)
    print(tokenizer.decode(written[0]))


if __name__ == "__main__":
    main()
