"""A program, as source text."""

import inspect
import re
from typing import NamedTuple

from tools.fuzz_arrays.grammar import HELPERS
from tools.fuzz_arrays.inputs import array

IMPORTS = "import math, pickle\nimport numpy as np\nimport scipy.special"
SCRIPT = """
import stridewise
compiled = stridewise.compile(f, options={{"race": False}})
for call in {calls}:
    for name, function in ("NumPy", f), ("compiled", compiled):
        arguments = inputs(*call)
        try:
            result = function(*arguments)
        except Exception as error:
            result = error
        print(f"{{name}}, call {{call}}: {{result!r}}\\n  arguments afterwards: {{arguments!r}}")
"""


class Program(NamedTuple):
    function: str  # Defines `f`.
    inputs: str  # Defines `inputs(seed, n, m)`, which makes the arguments of `f`.
    calls: tuple[tuple[int, int, int], ...]

    def load(self):
        namespace = {"__name__": "fuzzed", "array": array}
        exec("\n".join([IMPORTS, *HELPERS.values(), self.inputs, self.function]), namespace)
        return namespace

    def script(self):
        used = [text for name, text in HELPERS.items() if re.search(rf"\b{name}\(", self.function)]
        parts = [IMPORTS, inspect.getsource(array), self.inputs, *used, self.function]
        return "\n\n".join(map(str.strip, [*parts, SCRIPT.format(calls=list(self.calls))]))
