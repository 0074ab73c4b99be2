"""Autocast, `GradScaler`, a fused optimizer, recomputation, `torch.compile` and timers."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
cuda = torch.cuda.is_available()
device = torch.device("cuda" if cuda else "cpu")


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.full((8,), 0.5).to(device)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def attend(self, x):
        return self.block(x, nn.Transformer.generate_square_subsequent_mask(5).to(device))

    def forward(self, x):
        return Noisy.apply(checkpoint(self.attend, x, use_reentrant=False))


model = Net().to(device)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler(enabled=cuda)
if cuda:
    model = torch.compile(model, fullgraph=True)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
for _ in range(2):
    x = torch.randn(2, 5, 8).to(device)
    with torch.autocast("cuda", torch.float16, enabled=cuda):
        loss = (model(x) - x).square().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print("loss", loss.item())
if cuda:
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
