"""Eager mode on NVIDIA GPUs, through CuPy. Nothing imports CuPy before a program asks for one."""
