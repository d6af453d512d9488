"""A model as a program that needs no source: to save, to load elsewhere, or to link into C.

_tracing, _recording, _state    one call of the model, at particular sizes, as a graph
_cases, _fitting, _watching     from such graphs to a few that serve every allowed size
_contents, _vocabulary          what a program is
_format, _verification          its file, and the proof that it is safe to run
_graphs                         the way to today's IR, for `_module` and `_native`
"""

from stridewise.export._dims import Dim, dims
from stridewise.export._errors import ExportError
from stridewise.export._program import ExportedProgram, build, export, load, save

__all__ = ["export", "save", "load", "build", "Dim", "dims", "ExportedProgram", "ExportError"]
__dir__ = __all__.copy  # `import stridewise.export` does not pass through `_namespace`.
