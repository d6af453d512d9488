"""A fuzzer of NumPy functions under `compile`."""
