"""New tensors: from shapes, from random streams and from Python data."""
