"""NumPy functions under `compile`.

Recording every trip of a scalar loop would take longer than running it. So these functions are not
run on lazy values, as tensor code is, but read: `tracing` interprets their bytecode on abstract
arrays, and goes through each loop once. What it can follow is a *region*, which becomes one
routine. The instruction that ends a region is run on real values, and the next region starts there.
"""
