"""GEMM, convolution and FlashAttention: their heart is the microkernel, a tile in registers."""
