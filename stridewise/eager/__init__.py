"""The eager runtime: strided tensors, the dispatcher, operators and autograd.

Internal. It works without the compiler, and is the oracle for everything compiled.
"""
