"""From a model to its tree, two traces, their steps, and the description."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mlower.errors import ExportError
from mlower.exporter.arguments import Arguments
from mlower.exporter.files import Exported
from mlower.exporter.forwards import write_forwards
from mlower.exporter.literals import BATCH, dtype_name, size_expression
from mlower.exporter.modules import Json, ModuleWriter
from mlower.exporter.optimizers import write_optimizer
from mlower.exporter.statements import Origins
from mlower.exporter.steps import read_flow, tree_values
from mlower.exporter.trace import Trace, Tracer, first_axes, output_rows
from mlower.exporter.tree import Kind, Place, read_tree


def write_port(example: torch.Tensor, rows: Mapping[int, Any]) -> Json:
    """`rows` has the expressions for those sizes of a first axis that follow the batch size."""
    port: Json = {"shape": [rows.get(size, size) for size in example.shape[:1]]}
    port["shape"] += example.shape[1:]
    if example.dtype != torch.float32:
        port["dtype"] = dtype_name(example.dtype)
    if example.dtype in (torch.int64, torch.int32, torch.uint8) and example.numel():
        port["range"] = [max(int(example.min()), 0), max(int(example.max()), 0) + 1]
    return port


def write_modules(
    root: Place, names: Sequence[str], traces: Sequence[Trace], origins: Origins
) -> Json:
    parameters = root.named("parameters")
    has_ties = len(set(map(id, parameters.values()))) < len(parameters)
    if has_ties or not traces[0].returns_as_is:
        root.kind = Kind.OWN
    forwards, used = {}, set()
    if root.kind is not Kind.BUILT_IN:
        tree = tree_values(root)
        flows = [read_flow(trace, tree, names) for trace in traces]
        forwards = write_forwards(root, flows, tree, origins)
        values = [v for flow in flows for step in flow.steps for v in step.inputs]
        used = {
            path for value in values + flows[0].outputs + flows[1].outputs for path in value.paths
        }
        used |= {call.place.path for flow in flows for step in flow.steps for call in step.calls}
    writer = ModuleWriter(forwards, used, traces[0].in_evaluation)
    model = writer.layer(root)
    return ({"modules": writer.modules} if writer.modules else {}) | {"model": model}


def describe(arguments: Arguments) -> Exported:
    model, inputs, targets = arguments.model, arguments.inputs, arguments.targets
    loss, metrics, optimizers = arguments.loss, arguments.metrics, arguments.optimizers
    root = read_tree(model)
    weights = root.named("parameters", "buffers")
    for tensor in weights.values():
        dtype_name(tensor.dtype)
    trainable = {k: v for k, v in root.named("parameters").items() if v.requires_grad}
    written = [write_optimizer(optimizer, trainable) for optimizer in optimizers]

    traces = Tracer(root, arguments.convention, needs_gradients=loss is not None).both_modes()
    if traces[0].outputs != traces[1].outputs:
        raise ExportError("forward returns other values in training; pick some with `outputs`")
    follows_batch = dict(zip(inputs, first_axes(traces[0]), strict=True))
    batch = next((len(inputs[name]) for name in inputs if follows_batch[name]), None)
    rows = {count: size_expression(size) for count, size in output_rows(traces[0]).items()}
    rows |= {batch: BATCH} if batch else {}

    origins: Origins = {}
    description: Json = {"mlower": 1} | ({"consts": {BATCH: batch}} if batch else {})
    description |= write_modules(root, list(inputs), traces, origins)
    description["inputs"] = {
        k: write_port(v, rows if follows_batch[k] else {}) for k, v in inputs.items()
    }
    description["outputs"] = traces[0].outputs
    training = {
        "targets": {k: write_port(v, rows) for k, v in targets.items()},
        "loss": loss if loss is None or isinstance(loss, str) else list(loss),
        "metrics": dict(metrics or {}),
        "optimizers": [optimizer for optimizer in written if optimizer],
    }
    return Exported(description | {k: v for k, v in training.items() if v}, weights, origins)
