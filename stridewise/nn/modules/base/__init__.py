"""The parts that `Module` and the built-in layers are made of."""
