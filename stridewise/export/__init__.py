"""A model as a program that needs no source: to save, to load elsewhere, or to link into C."""

from stridewise.export._dims import Dim, dims
from stridewise.export._errors import ExportError
from stridewise.export._program import ExportedProgram, export, load, save

__all__ = ["export", "save", "load", "Dim", "dims", "ExportedProgram", "ExportError"]
