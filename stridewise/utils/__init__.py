"""Utilities around training: data loading, activation checkpoints and interchange."""

from stridewise.utils import checkpoint as checkpoint
from stridewise.utils import data as data
from stridewise.utils import dlpack as dlpack
