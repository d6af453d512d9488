"""The CUDA back end: from the loop IR to CUDA C, which NVRTC compiles and CuPy launches.

Generating source needs neither a GPU nor CuPy. Start reading at `schedule`, then `emitter`.
"""
