import gc
import signal

import torch

# The references are small, and PyTorch's idle threads would spin beside the programs under test.
torch.set_num_threads(1)

# PyTorch and its kin make a million objects, which the collector would walk again and again.
gc.freeze()
gc.set_threshold(50_000)

# Under nohup or `&`, the programs under test would ignore the signals that should stop them.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
