"""Operators that go by the order of values."""
