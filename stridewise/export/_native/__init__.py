"""A program as an object file, a header and a file of weights, for C."""
