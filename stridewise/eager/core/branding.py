"""The name under which dtypes, sizes and layouts print.

Libraries take `str(dtype)` apart, so it is "torch" while Stridewise stands in for PyTorch.
"""

package = "stridewise"
