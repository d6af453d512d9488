"""Quantized tensors: ordinary tensors of integers and scales, in a wrapper."""
