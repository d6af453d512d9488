"""A long graph that repeats itself is cut into pieces, and equal pieces are compiled once."""
