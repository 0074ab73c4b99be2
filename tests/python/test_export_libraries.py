"""Models of Transformers, timm and torchvision through `mlower.export`.

Small configurations always run. With MLOWER_PRETRAINED=1, so do real models, which are downloaded.
"""

import json
import os

import pytest
import torch
from exporting import check, plain_defaults, without_dropout
from mlower import export, load

pytestmark = pytest.mark.large
defaults = pytest.fixture(autouse=True)(plain_defaults)
downloads = pytest.mark.skipif("MLOWER_PRETRAINED" not in os.environ, reason="downloads a model")

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
# ReLU inputs that rounding carries across zero move a gradient by a few percent.
RELU_TOLERANCE = 0.1


def text(low=0, high=50):
    mask = (torch.arange(20) < torch.tensor([[20], [7], [13]])).long()
    return {"input_ids": torch.randint(low, high, (3, 20)), "attention_mask": mask}


def configured(name, **settings):
    import transformers

    model = getattr(transformers, name)
    return without_dropout(model(model.config_class(**settings)))


def pretrained(auto_class, name, **settings):
    import transformers

    return without_dropout(getattr(transformers, auto_class).from_pretrained(name, **settings))


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("GPT2LMHeadModel", SMALL, "logits"),
        ("LlamaForCausalLM", SMALL | {"intermediate_size": 24, "num_key_value_heads": 2}, "logits"),
        ("BertModel", SMALL | {"intermediate_size": 24}, "last_hidden_state"),
    ],
    ids=["gpt2", "llama", "bert"],
)
def test_small_transformer(name, settings, key, tmp_path):
    description = check(configured(name, **settings), text(), tmp_path, key).read_text()
    assert '"repeat": 2' in description and "for each in" in description


def test_mixture_of_experts_multiplies_each_row_once(tmp_path):
    settings = SMALL | {"num_hidden_layers": 1, "intermediate_size": 24, "num_key_value_heads": 2}
    model, inputs = configured("MixtralModel", num_local_experts=3, **settings).eval(), text()
    export(model, tmp_path / "net.json", inputs, ["last_hidden_state"], verify=False)
    assert "F.grouped_mm(" in (tmp_path / "net.json").read_text()
    with load(tmp_path / "net.json") as net:
        torch.testing.assert_close(net(**inputs), model(**inputs).last_hidden_state)


def test_small_t5(tmp_path):
    inputs = text() | {"decoder_input_ids": torch.randint(0, 50, (3, 9))}
    model = configured("T5ForConditionalGeneration", dropout_rate=0, num_decoder_layers=1, **T5)
    check(model, inputs, tmp_path, "logits")


def test_a_cache_is_returned_when_asked_for(tmp_path):
    model, path = configured("GPT2Model", **SMALL | {"num_hidden_layers": 1}), tmp_path / "m.json"
    export(model, path, inputs={"input_ids": text()["input_ids"]}, outputs=["past_key_values"])
    names = json.loads(path.read_text())["outputs"]
    assert names == ["past_key_values_0_keys", "past_key_values_0_values"]


def test_small_vision_transformer(tmp_path):
    from timm.models import VisionTransformer

    model = VisionTransformer(16, 4, num_classes=5, embed_dim=16, depth=2, num_heads=2)
    check(model, {"x": torch.randn(2, 3, 16, 16)}, tmp_path)


def test_small_convolutional_network(tmp_path):
    from torchvision.models import EfficientNet
    from torchvision.models.efficientnet import MBConvConfig

    stages = [MBConvConfig(2, 3, 2, 8, 16, 2)]
    model = EfficientNet(stages, dropout=0, stochastic_depth_prob=0, num_classes=5)
    check(model, {"x": torch.randn(4, 3, 16, 16)}, tmp_path)


@downloads
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_pretrained_decoder(name, tmp_path):
    model, ids = pretrained("AutoModelForCausalLM", name), torch.randint(0, 50257, (2, 24))
    description = check(model, {"input_ids": ids}, tmp_path, "logits").read_text()
    assert len(description) < 40_000
    assert description.count('"forward"') < 20, "the blocks do not share their modules"


@downloads
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"]
)
def test_pretrained_encoder(name, tmp_path):
    check(pretrained("AutoModel", name), text(1000, 9000), tmp_path, "last_hidden_state")


@downloads
@pytest.mark.parametrize(
    ("name", "side", "tolerance"),
    [("google/vit-base-patch16-224", 224, 1e-4), ("microsoft/resnet-50", 96, RELU_TOLERANCE)],
)
def test_pretrained_classifier(name, side, tolerance, tmp_path):
    model, images = (
        pretrained("AutoModelForImageClassification", name),
        torch.randn(2, 3, side, side),
    )
    check(model, {"pixel_values": images}, tmp_path, "logits", tolerance=tolerance)


@downloads
def test_pretrained_resnet18(tmp_path):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    check(model, {"x": torch.randn(4, 3, 96, 96)}, tmp_path, tolerance=RELU_TOLERANCE)
