"""`.cuda()`, the old tensor types, two optimizers, and a gradient penalty."""

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable

torch.manual_seed(0)
random = np.random.default_rng(0)
cuda = torch.cuda.is_available()
Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
generator = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 4))
critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 8)), nn.Tanh(), nn.Linear(8, 1))
if cuda:
    generator = generator.cuda()
    critic = critic.cuda()
for_generator = torch.optim.Adam(generator.parameters())
for_critic = torch.optim.RMSprop(critic.parameters())
for _ in range(2):
    real = Variable(torch.randn(6, 4).type(Tensor))
    fake = generator(Tensor(random.normal(size=(6, 2))))
    share = torch.rand(6, 1)
    share = share.cuda() if cuda else share
    between = (share * real + (1 - share) * fake).detach().requires_grad_()
    ones = Tensor(6, 1).fill_(1.0)
    assert isinstance(ones, Tensor) and ones.is_cuda == cuda
    (slope,) = torch.autograd.grad(critic(between), between, ones, create_graph=True)
    loss = (
        critic(fake.detach()).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).pow(2).mean()
    )
    for_critic.zero_grad()
    loss.backward()
    for_critic.step()
    for_generator.zero_grad()
    critic(fake).mean().neg().backward()
    for_generator.step()
    print("loss", loss.data.cpu().numpy())
