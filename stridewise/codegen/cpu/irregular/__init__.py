"""Kernels whose elements are not independent: scans, sorts, compaction and scatters."""
