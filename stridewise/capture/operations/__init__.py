"""Single operations as generated kernels, for eager mode. See `eager.generated`."""
