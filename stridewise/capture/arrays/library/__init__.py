"""What NumPy's and Python's functions mean, in the operations of the graph IR. See `table`."""
