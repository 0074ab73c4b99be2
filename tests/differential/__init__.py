"""Random descriptions, compiled by mlower and compared with PyTorch."""
