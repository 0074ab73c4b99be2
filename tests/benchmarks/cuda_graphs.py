"""Captures PyTorch's whole step as one CUDA graph: forward, backward, clipping and the update."""

import torch

WARM_UP_STEPS = 3


def keeping_buffers(step, model):
    """A graph reads fixed addresses, so a buffer that forward assigns anew is copied back."""
    buffers = [(m, *named) for m in model.modules() for named in m.named_buffers(recurse=False)]

    def in_place(batch):
        step(batch)
        for module, name, buffer in buffers:
            if getattr(module, name) is not buffer:
                buffer.copy_(getattr(module, name).detach())
                setattr(module, name, buffer)

    return in_place


def waits_for_the_gpu(step, batch):
    """Such a step cannot be captured, and to try it could spoil PyTorch's state."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(batch)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def captured(step, model, example):
    """A function that does what `step` does to a batch by replaying a graph, or None."""
    step = keeping_buffers(step, model)
    fixed = {name: tensor.clone() for name, tensor in example.items()}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step(fixed)
        waits = waits_for_the_gpu(step, fixed)
    torch.cuda.synchronize()
    if waits:
        return None
    with torch.cuda.graph(graph, stream=stream):
        step(fixed)

    def replay(batch):
        for name, tensor in fixed.items():
            tensor.copy_(batch[name])
        graph.replay()

    # The graph works on the model's and the optimizer's memory, which `step` keeps alive.
    replay.step = step
    return replay
