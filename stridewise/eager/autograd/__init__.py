"""Reverse-mode differentiation: a tape of nodes, and an engine that walks it."""
