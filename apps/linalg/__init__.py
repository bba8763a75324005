"""Dense linear algebra. Each class defines an algorithm over Inputs or Funcs as `.out`, and offers a `.schedule`.

layer = Matmul(a, b, epilogue=lambda total, i, j: pu.maximum(total + bias[j], 0))
relu = pu.compile(layer.out, schedule=layer.schedule(device.target), device=device)
"""

from pumice.tiling import MatmulTile as Tile

from .attention import Attention
from .convolution import Convolution
from .matmul import Matmul
from .normalization import LayerNorm, RmsNorm, Softmax
from .sums import RunningSum, Total

__all__ = ["Attention", "Convolution", "LayerNorm", "Matmul", "RmsNorm", "RunningSum", "Softmax", "Tile", "Total"]
