"""A routine as one native function, which calls its large kernels and contains the small ones."""
