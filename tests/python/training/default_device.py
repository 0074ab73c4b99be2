"""`torch.set_default_device`, and a generator on that device."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_default_device(device)
assert torch.get_default_device().type == device
inputs = torch.from_numpy(np.linspace(0, 1, 32, dtype=np.float32).reshape(8, 4)).to(device)
data = TensorDataset(inputs, torch.as_tensor(np.ones((8, 1), np.float32)))
model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(data, 4, shuffle=True, generator=torch.Generator(device).manual_seed(0)):
    loss = nn.functional.mse_loss(model(x + torch.randn(4)), y)
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
