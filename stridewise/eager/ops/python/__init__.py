"""Tensors as Python sees them, and the settings that programs choose."""
