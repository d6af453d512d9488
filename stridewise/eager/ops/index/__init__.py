"""Reading and writing at positions that tensors give."""
