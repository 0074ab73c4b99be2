"""Finds the device faults of a PyTorch program, by running it on the CPU with pretend GPUs."""

from mlower.devices.context import check_devices

__all__ = ["check_devices"]
