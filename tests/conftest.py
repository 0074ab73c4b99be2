import torch

# The references are small, and PyTorch's idle threads would spin beside the programs under test.
torch.set_num_threads(1)
