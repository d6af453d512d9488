"""The CPU back end: LLVM IR with explicit vectors, run on a pool of threads."""
