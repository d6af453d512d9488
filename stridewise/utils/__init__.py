"""Utilities around training: data loading, activation checkpoints and interchange."""
