"""Recognising attention that is written by hand, and making it FlashAttention."""
