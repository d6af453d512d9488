"""What kernels stand on: back ends, memory, threads, random streams and other libraries."""
