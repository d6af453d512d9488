"""What `save` does when it is not told. The stand-in for `torch` changes it."""

from typing import Literal

Format = Literal["safetensors", "pytorch"]

format: Format = "safetensors"
