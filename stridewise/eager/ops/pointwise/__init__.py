"""Elementwise operators. Start with `arithmetic`."""
