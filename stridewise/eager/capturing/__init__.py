"""All that eager code knows of `compile`, which it may not import."""
