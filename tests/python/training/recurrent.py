"""`device=`, packed sequences, batches in dictionaries, CTC, and a sparse embedding."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, sparse=True)
        self.lstm, self.head = nn.LSTM(4, 5), nn.Linear(5, 3)

    def forward(self, ids, lengths, tags):
        state = torch.zeros(1, 2, 5, device=device), torch.zeros(1, 2, 5).to(device)
        packed = pack_padded_sequence(self.embed(ids), lengths.cpu(), enforce_sorted=False)
        hidden, sizes = pad_packed_sequence(self.lstm(packed, state)[0])
        mask = torch.arange(len(hidden))[:, None] < sizes
        scores = self.head(hidden * mask.to(device)[..., None]).log_softmax(2)
        alignment = F.ctc_loss(scores, torch.tensor([1, 2]), sizes, torch.tensor([1, 1]))
        return F.nll_loss(scores[mask], tags[mask]) + alignment


model = Tagger().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    batch = {
        "ids": torch.randint(9, (4, 2)),
        "lengths": torch.tensor([3, 4]),
        "tags": torch.randint(3, (4, 2)),
    }
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    loss = model(**batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", f"{loss:.6f}")
