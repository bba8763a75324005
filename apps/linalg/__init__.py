"""Dense linear algebra. Each class defines an algorithm over Inputs or Funcs as `.out`, and offers a `.schedule`."""

from .attention import Attention
from .convolution import Convolution
from .matmul import Matmul
from .rows import LayerNorm, RmsNorm, Softmax
from .tiling import Tile
from .totals import RunningSum, Total

__all__ = ["Attention", "Convolution", "LayerNorm", "Matmul", "RmsNorm", "RunningSum", "Softmax", "Tile", "Total"]
