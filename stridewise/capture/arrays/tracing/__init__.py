"""Abstract interpretation: from a frame of real values to a routine, its guards and its exits."""
