"""Runs one program on the simulated GPU, in a process of its own: scenarios.py NAME IMAGE."""

import sys
from pathlib import Path

from client import Gpu
from planted_faults import FAULTS
from sound_programs import SOUND

if __name__ == "__main__":
    name, image = sys.argv[1:]
    device = Gpu(Path(image).read_bytes())
    (SOUND.get(name) or FAULTS[name][0])(device)
    device.wait()
