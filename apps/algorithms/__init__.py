"""Classic algorithms as Funcs, which compose with the rest of a pipeline and need no schedule."""

from ._compact import compact
from ._fft import fft
from ._sort import sort

__all__ = ["compact", "fft", "sort"]
