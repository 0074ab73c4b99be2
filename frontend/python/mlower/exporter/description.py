"""Puts the description together: the model's translation, its ports, and how it trains."""

from collections.abc import Mapping
from typing import Any

import torch

from mlower.exporter.arguments import LOSS, Arguments
from mlower.exporter.files import Exported
from mlower.exporter.inspection import inspect_model, model_warnings
from mlower.exporter.literals import BATCH, dtype_name, size_expression
from mlower.exporter.modules import Json
from mlower.exporter.optimizers import write_optimizers
from mlower.exporter.procedure_traces import Procedure
from mlower.exporter.sizes import Axis
from mlower.exporter.snapshot import preserved
from mlower.exporter.source import quiet
from mlower.exporter.translation import Translation, translate


def write_port(example: torch.Tensor, rows: Mapping[int, Any], axes: Mapping[int, Axis]) -> Json:
    """`rows` has the expressions for those sizes of a first axis that follow the batch size."""
    port: Json = {"shape": [rows.get(size, size) for size in example.shape[:1]]}
    port["shape"] += example.shape[1:]
    for index, axis in axes.items():
        port["shape"][index] = str(axis)
    if example.dtype != torch.float32:
        port["dtype"] = dtype_name(example.dtype)
    if example.dtype in (torch.int64, torch.int32, torch.uint8) and example.numel():
        port["range"] = [max(int(example.min()), 0), max(int(example.max()), 0) + 1]
    return port


def write_entry(arguments: Arguments, procedure: Procedure) -> Json:
    assert procedure.name
    trace, examples = procedure.trace, arguments.entries[procedure.name].inputs
    rows = {count: size_expression(size) for count, size in trace.record.rows.items()}
    entry = {
        "inputs": {
            k: write_port(
                v, rows if trace.follows_batch[k] else {}, arguments.sizes.axes.get(k, {})
            )
            for k, v in examples.items()
        },
        "outputs": trace.record.outputs,
        "body": procedure.body,
    }
    return {key: value for key, value in entry.items() if value}


def write_adapter(model: torch.nn.Module) -> Json:
    """What of a `LoraConfig` has become numbers in the statements, and shows in no tensor."""
    configs = (vars(each).get("peft_config") for each in model.modules())
    config = next((each.get("default") for each in configs if isinstance(each, dict)), None)
    settings = {key: getattr(config, key, None) for key in ("lora_alpha", "use_rslora", "use_dora")}
    pattern = getattr(config, "alpha_pattern", None) or {}
    settings |= {f"alpha_pattern.{key}": value for key, value in pattern.items()}
    return {key: value for key, value in settings.items() if value}


def write_description(
    arguments: Arguments, translation: Translation, optimizers: list[Json]
) -> Json:
    inputs, sizes, trace = arguments.inputs, arguments.sizes, translation.trace
    batch = next((len(inputs[name]) for name in inputs if trace.follows_batch[name]), None)
    rows = {count: size_expression(size) for count, size in trace.record.rows.items()}
    scorers = {
        name: scorer if isinstance(scorer, str) else list(scorer)
        for name, scorer in arguments.scorers.items()
        if not callable(scorer)
    } | translation.scorers
    description = {
        "mlower": 1,
        "needs_weights": bool(translation.root.named("parameters", "buffers")),
        "adapter": write_adapter(arguments.model),
        "consts": {BATCH: batch} if batch else sizes.usual,
        "sizes": {name: {"min": each.low, "max": each.high} for name, each in sizes.ranges.items()},
        **translation.model,
        "inputs": {
            k: write_port(v, rows if trace.follows_batch[k] else {}, sizes.axes.get(k, {}))
            for k, v in inputs.items()
        },
        "outputs": trace.record.outputs,
        "targets": {
            k: write_port(v, rows, sizes.axes.get(k, {})) for k, v in arguments.targets.items()
        },
        "entries": {p.name: write_entry(arguments, p) for p in translation.procedures if p.name},
        "train_step": next((p.body for p in translation.procedures if p.trains), None),
        "loss": scorers.get(LOSS),
        "metrics": {name: scorers[name] for name in arguments.metrics},
        "optimizers": optimizers,
        "clip_grad_norm": arguments.clip_grad_norm,
    }
    return {key: value for key, value in description.items() if value}


def describe(arguments: Arguments) -> Exported:
    # The trace writes no real tensor. A scheduler may write a learning rate that is one.
    with quiet(), preserved(arguments.roots, copies=lambda tensor: tensor.numel() == 1):
        root = inspect_model(arguments)
        optimizers = write_optimizers(arguments, root.named("parameters"))
        translation = translate(arguments)
    description = write_description(arguments, translation, optimizers)
    weights = translation.root.named("parameters", "buffers")
    warnings = model_warnings(arguments, translation.outside)
    return Exported(description, weights, warnings, translation.has_conditions)
