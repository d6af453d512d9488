"""`compile`: record what a function does to tensors, and run that as fused code. Internal."""
