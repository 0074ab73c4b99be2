"""Writes a PyTorch model as a description for the mlower compiler."""

from mlower.errors import ExportError
from mlower.exporter import export

__all__ = ["ExportError", "export"]
