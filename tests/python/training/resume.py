"""`torch.load(map_location=)`, optimizer state from a file, and an averaged copy."""

import copy

import torch
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def step(model, optimizer, x):
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())


first = nn.Linear(4, 2)
optimizer = torch.optim.Adam(first.parameters())
x = torch.randn(3, 4)
step(first, optimizer, x)
torch.save({"model": first.state_dict(), "optimizer": optimizer.state_dict(), "x": x}, "run.pt")

saved = torch.load("run.pt", map_location="cpu")
model = nn.Linear(4, 2)
model.load_state_dict(saved["model"])
optimizer = torch.optim.Adam(model.parameters())
optimizer.load_state_dict(saved["optimizer"])
model = model.to(device)
for state in optimizer.state.values():
    state.update({name: state[name].to(device) for name in ("exp_avg", "exp_avg_sq")})
average = copy.deepcopy(model)
step(model, optimizer, torch.load("run.pt", map_location=device)["x"])
torch.save(saved["x"].to(device), "x.pt")
step(model, optimizer, torch.load("x.pt"))
for old, new in zip(average.parameters(), model.parameters(), strict=True):
    old.data.lerp_(new.data, 0.1)
