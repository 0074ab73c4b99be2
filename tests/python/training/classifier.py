"""`.to()`, a `DataLoader` with workers and `pin_memory`, clipping, and evaluation."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
data = TensorDataset(torch.randn(24, 1, 6, 6), torch.randint(3, (24,)))
train, test = random_split(data, [16, 8], generator=torch.Generator().manual_seed(1))
model = nn.Sequential(
    nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(0.2), nn.Flatten(), nn.Linear(32, 3)
)
model = model.to(device)
criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0])).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
pin = torch.cuda.is_available()
for images, labels in DataLoader(train, 8, shuffle=True, num_workers=1, pin_memory=pin):
    images = images.to(device, non_blocking=True)
    labels = labels.to(device)
    optimizer.zero_grad()
    logits = model(images)
    loss = criterion(logits, labels)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    print("loss", loss.item(), (logits.argmax(1) == labels).sum().item())
model.eval()
with torch.inference_mode():
    for images, labels in DataLoader(test, 4, pin_memory=pin):
        print("loss", criterion(model(images.to(device)), labels.to(device)).item())
