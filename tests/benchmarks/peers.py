"""The runners of mlower's peers, each set up as a careful user would. JAX has its own file."""

import os
import sys

import torch
import torch._inductor.config
from timing import cycling


def torch_step(reference, infers, precision, compiled):
    """A function that does one step of a description to a batch, in PyTorch."""
    reference.model.train(not infers).to(memory_format=torch.channels_last)
    device = reference.env["device"].type
    is_written = "train_step" in reference.doc and not infers
    function = reference.forward if infers else reference.loss
    if is_written:
        function = reference.written_figures
    if compiled:
        function = torch_compiled(function, infers)

    def step(batch):
        with (
            torch.inference_mode(infers),
            torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"),
        ):
            result = function(batch)
        # A batch may take no branch that has a trainable parameter.
        if not infers and not is_written and result.requires_grad:
            result.backward()
            reference.update()

    return step


def torch_compiled(function, infers):
    torch.compiler.reset()
    torch._inductor.config.freezing = infers
    return torch.compile(function)


def start_onnxruntime(file, precision):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(file, settings)
    return lambda arrays: session.run(None, arrays)


def start_openvino(file, precision):
    sys.modules["openvino_telemetry"] = None  # with that module, the import itself is reported
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
    }
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)


ONNX_PEERS = {"onnxruntime": start_onnxruntime, "openvino": start_openvino}


def onnx_runners(model, batches, folder, precision):
    """ONNX Runtime and OpenVINO on `model(**batch)`, and remarks on those that cannot run it."""
    file, example = folder / "peer.onnx", batches[0]
    try:
        torch.onnx.export(model, (), file, kwargs=example, input_names=[*example], verbose=False)
    except torch.onnx.OnnxExporterError:
        return {}, ["no ONNX export"]
    starts = dict(ONNX_PEERS)
    if any(tensor.dtype == torch.float64 for tensor in example.values()):
        del starts["openvino"]  # it would compute in float32
    arrays = [{name: tensor.numpy() for name, tensor in batch.items()} for batch in batches]
    runners, remarks = {}, []
    for name, start in starts.items():
        try:
            run = cycling(start(file, precision), arrays)
            run(1)
            runners[name] = run
        except ImportError:
            raise
        except Exception as error:  # each peer has kinds of its own
            remarks.append(f"{name} fails: {type(error).__name__}")
    return runners, remarks
