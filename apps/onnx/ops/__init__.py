"""ONNX's operators, by family. Each is a few lines that call the definitions in `pumice.apps.nn.ops`."""

from ...nn import ops as _definitions  # noqa: F401
from . import (  # noqa: F401
    classical,
    contrib,
    control_flow,
    convolution,
    creation,
    elementwise,
    indexing,
    normalization,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    regions,
    resize,
    sequences,
    shapes,
    signal,
    suppression,
    transformers,
    unique,
)
