"""Kernels whose heart is a tile of multiply-adds in registers: matmul, convolution, attention."""
