"""A training script that would stop on a GPU: `python -m mlower check train.py` finds where."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = torch.full((4,), 0.5)
        self.fc = nn.Linear(4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc(x - self.mean)


model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(1000):
    x = torch.rand(8, 4).to(device)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
