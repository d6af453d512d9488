"""Eager mode's large operations, which run as generated kernels instead of NumPy's.

What is generated follows from an operation's kind and sizes alone, so its result never depends
on timing, or on what ran before. The kernels are made by `capture.operations`.
"""
