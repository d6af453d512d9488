"""Freezing: work that depends only on weights leaves the graph, and is done once."""
