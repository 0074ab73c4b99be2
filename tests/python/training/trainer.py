"""Transformers' `Trainer`, with a loss of its own, evaluation and a checkpoint."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
weights = torch.tensor([1.0, 3.0])


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"])
        assert outputs.logits.device.type == device.type
        loss = torch.nn.functional.cross_entropy(
            outputs.logits, inputs["labels"], weights.to(device)
        )
        print("loss", loss.item())
        return (loss, outputs) if return_outputs else loss


config = BertConfig(
    vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
)
data = [{"input_ids": torch.randint(20, (6,)), "labels": i % 2} for i in range(8)]
options = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    eval_strategy="epoch",
    fp16=device.type == "cuda",
    disable_tqdm=True,
)
model = BertForSequenceClassification(config)
Weighted(model, options, train_dataset=data, eval_dataset=data).train()
