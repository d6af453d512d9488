"""The two intermediate representations: a graph of tensors, and loops over elements. Internal."""
