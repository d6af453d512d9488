"""Sparse tensors: dense tensors of indices and of values, in a wrapper.

`tensor` has the wrapper, and `patterns` says where its entries are. Its operators are tensor code
over `primitives`, and over what `structure` works out from the indices, which `caching` keeps.
"""
