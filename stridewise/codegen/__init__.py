"""Back ends: from a program of fused kernels to machine code. Internal."""
