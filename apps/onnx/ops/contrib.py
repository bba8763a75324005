"""The fused operators of ONNX Runtime's own domain, which its optimiser and its quantiser write into models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ..builder import GraphBuilder, type_of
from ..table import Flag, reader_of, reads
from .axes import checked_axis
from .elementwise import binary, leaky_relu
from .normalization import layer_norm, rms_norm
from .pooling import average_pool, global_average_pool
from .products import matmul
from .quantized import dequantize, dynamic_quantize, matmul_integer, quantize
from .shapes import concat
from .windows import AutoPad, Numbers


def _plus(graph: GraphBuilder, x: TensorValue, *terms: TensorValue | None) -> TensorValue:
    for term in filter(None, terms):
        x = binary(graph, "add.Tensor", x, term)
    return x


def _with_sum(graph: GraphBuilder, result: TensorValue, total: TensorValue) -> Any:
    if any(graph.wanted_outputs[1:3]):
        raise pu.UnsupportedError("it gives its statistics, which only training needs")
    return result, None, None, total


@reads("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    graph: GraphBuilder,
    x: TensorValue,
    skip: TensorValue,
    scale: TensorValue,
    shift: TensorValue | None = None,
    bias: TensorValue | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _plus(graph, x, bias, skip)
    found = layer_norm(graph, total, scale, shift, epsilon=epsilon)
    return _with_sum(graph, found[0] if isinstance(found, tuple) else found, total)


@reads("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    graph: GraphBuilder,
    x: TensorValue,
    skip: TensorValue,
    scale: TensorValue,
    bias: TensorValue | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _plus(graph, x, bias, skip)
    return _with_sum(graph, rms_norm(graph, total, scale, epsilon=epsilon), total)


@reads("com.microsoft::FusedMatMul")
def fused_matmul(
    graph: GraphBuilder,
    a: TensorValue,
    b: TensorValue,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: Literal[0] = 0,
    transBatchB: Literal[0] = 0,
) -> Any:
    def turned(x: TensorValue, is_turned: int) -> TensorValue:
        last = len(x.shape) - 1
        return graph.permute(x, [*range(last - 1), last, last - 1]) if is_turned and last > 0 else x

    product = matmul(graph, turned(a, transA), turned(b, transB))
    return product if alpha == 1 else graph.apply("mul.Tensor", product, alpha)


@reads("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    graph: GraphBuilder,
    a: TensorValue,
    b: TensorValue,
    a_scale: TensorValue,
    b_scale: TensorValue,
    a_zero: TensorValue | None = None,
    b_zero: TensorValue | None = None,
    bias: TensorValue | None = None,
) -> Any:
    total = graph.cast(matmul_integer(graph, a, b, a_zero, b_zero), pu.f32)
    scale = binary(graph, "mul.Tensor", graph.cast(a_scale, pu.f32), graph.cast(b_scale, pu.f32))
    return _plus(graph, graph.cast(binary(graph, "mul.Tensor", total, scale), type_of(a_scale)), bias)


@reads("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    graph: GraphBuilder,
    a: TensorValue,
    b: TensorValue,
    b_scale: TensorValue,
    b_zero: TensorValue | None = None,
    bias: TensorValue | None = None,
) -> Any:
    codes, scale, zero = dynamic_quantize(graph, a)
    return matmul_integer_to_float(graph, codes, b, scale, b_scale, zero, b_zero, bias)


def _requantized(graph: GraphBuilder, real: TensorValue, like: TensorValue, scale: TensorValue, zero: Any) -> Any:
    return quantize(graph, real, scale, zero or graph.constant(0, type_of(like)))


def _on_real_values(graph: GraphBuilder, inputs: tuple[Any, ...], count: int, function: Callable[..., Any]) -> Any:
    """The inputs are `count` tensors, each with its scale and zero point, and then those two for the result."""
    given: list[Any] = [*inputs, None][: 3 * count + 2]
    if len(given) < 3 * count + 2 or len(inputs) > len(given) or not all(given[::3] + given[1:-1:3]):
        raise pu.FormatError(f"it has {len(inputs)} inputs, or lacks one that it needs")
    real = [dequantize(graph, *given[3 * n : 3 * n + 3]) for n in range(count)]
    return _requantized(graph, function(*real), given[0], *given[-2:])


@reads("com.microsoft::QLinearAdd")
def quantized_add(graph: GraphBuilder, *inputs: Any) -> Any:
    return _on_real_values(graph, inputs, 2, lambda a, b: binary(graph, "add.Tensor", a, b))


@reads("com.microsoft::QLinearMul")
def quantized_mul(graph: GraphBuilder, *inputs: Any) -> Any:
    return _on_real_values(graph, inputs, 2, lambda a, b: binary(graph, "mul.Tensor", a, b))


@reads("com.microsoft::QLinearSigmoid")
def quantized_sigmoid(graph: GraphBuilder, *inputs: Any) -> Any:
    return _on_real_values(graph, inputs, 1, lambda x: graph.apply("sigmoid", x))


@reads("com.microsoft::QLinearLeakyRelu")
def quantized_leaky_relu(graph: GraphBuilder, *inputs: Any, alpha: float = 0.01) -> Any:
    return _on_real_values(graph, inputs, 1, lambda x: leaky_relu(graph, x, alpha=alpha))


@reads("com.microsoft::QLinearSoftmax")
def quantized_softmax(graph: GraphBuilder, *inputs: Any, opset: int, axis: int = -1) -> Any:
    softmax = reader_of("", "Softmax", opset)
    if softmax is None:
        raise pu.FormatError(f"there is no Softmax in its opset {opset}")
    return _on_real_values(graph, inputs, 1, lambda x: softmax.read(graph, x, axis=axis))


@reads("com.microsoft::QLinearWhere")
def quantized_where(graph: GraphBuilder, condition: TensorValue, *inputs: Any) -> Any:
    return _on_real_values(graph, inputs, 2, lambda a, b: graph.apply("where.self", *graph.aligned(condition, a, b)))


@reads("com.microsoft::QLinearGlobalAveragePool")
def quantized_global_average_pool(graph: GraphBuilder, *inputs: Any, channels_last: Literal[0] = 0) -> Any:
    return _on_real_values(graph, inputs, 1, lambda x: global_average_pool(graph, x))


@reads("com.microsoft::QLinearAveragePool")
def quantized_average_pool(
    graph: GraphBuilder,
    *inputs: Any,
    kernel_shape: Numbers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0] = 0,
    channels_last: Literal[0] = 0,
    count_include_pad: Flag = 0,
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    def pooled(x: TensorValue) -> Any:
        return average_pool(
            graph, x, kernel_shape=kernel_shape, auto_pad=auto_pad, count_include_pad=count_include_pad, pads=pads,
            strides=strides,
        )  # fmt: skip

    return _on_real_values(graph, inputs, 1, pooled)


@reads("com.microsoft::QLinearConcat")
def quantized_concat(graph: GraphBuilder, scale: TensorValue, zero: TensorValue, *parts: Any, axis: int) -> Any:
    return _on_real_values(graph, (*parts, scale, zero), len(parts) // 3, lambda *x: concat(graph, *x, axis=axis))


@reads("com.microsoft::QGemm")
def quantized_gemm(
    graph: GraphBuilder,
    a: TensorValue,
    a_scale: TensorValue,
    a_zero: TensorValue,
    b: TensorValue,
    b_scale: TensorValue,
    b_zero: TensorValue,
    bias: TensorValue | None = None,
    scale: TensorValue | None = None,
    zero: TensorValue | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    checked_axis(1, min(len(a.shape), len(b.shape)))
    left, right = (graph.permute(x, [1, 0]) if turned else x for x, turned in ((a, transA), (b, transB)))
    total = graph.cast(_plus(graph, matmul_integer(graph, left, right, a_zero, b_zero), bias), pu.f32)
    real = binary(
        graph, "mul.Tensor", total, graph.apply("mul.Tensor", binary(graph, "mul.Tensor", a_scale, b_scale), alpha)
    )
    return _requantized(graph, real, a, scale, zero) if scale else real
