"""Every operation and cast in every type, on each kind of target and in the constant folder."""

import operator
from contextlib import nullcontext
from functools import cache, reduce

import numpy as np
import pumice as pu
import pytest
from operands import differences, edge_values, operand_pairs, random_values
from pumice.ir.build import Rewriter, const, rebuild
from pumice.ir.node import Op
from pumice.runtime.dtypes import DTYPES, integer_type
from pumice.runtime.execution.executable import Executable

ALL = list(DTYPES.values())
ROW, X = pu.vars("row x")
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor]
ARITHMETIC = [operator.add, operator.sub, operator.mul]
PARTIAL = [operator.floordiv, operator.mod, operator.lshift, operator.rshift]


def operations(a, b):
    """Each operation on two values of one type, by name."""
    dtype = a.dtype
    binary = [*COMPARISONS, pu.minimum, pu.maximum]
    binary += ARITHMETIC + [operator.truediv] if dtype.is_float else BITWISE
    binary += ARITHMETIC + PARTIAL if dtype.is_integer else []
    found = {function.__name__: function(a, b) for function in binary}
    if dtype is not pu.bool_:
        found["neg"] = -a
    if not dtype.is_float:
        found["invert"] = ~a
    return found


def known_range_operations(a, b):
    """The shorter forms that constants and known ranges allow."""
    dtype, found = a.dtype, {}
    if dtype.is_integer:
        others = {n: pu.cast(dtype, n) for n in (0, 1, 3, 8, 100, -1, -4, dtype.min, dtype.max)}
        others |= {"small": b & 7, "positive": (b & 63) + 1}
        for name, other in others.items():
            found |= {f"{function.__name__} {name}": function(a, other) for function in PARTIAL}
        found |= {f"natural {function.__name__}": function(a & dtype.max >> 1, b & 63) for function in PARTIAL}
    elif dtype.is_float:
        for value in (1.5, np.inf, np.nan):
            for function in (pu.minimum, pu.maximum):
                found |= {f"{function.__name__} {value}": function(a, value)}
                found |= {f"{value} {function.__name__}": function(value, a)}
    return found


class Table:
    """Named expressions as the rows of one output for each type, and what the interpreter makes of them."""

    def __init__(self, expressions, length, arguments):
        self.rows, self.outputs, self.arguments = [], [], arguments
        for dtype in dict.fromkeys(expression.dtype for expression in expressions.values()):
            names = [name for name, expression in expressions.items() if expression.dtype is dtype]
            output = pu.Func(f"out_{dtype}", shape=(len(names), length))
            output[ROW, X] = by_position(ROW, [expressions[name] for name in names])
            self.rows.append(names)
            self.outputs.append(output)
        self.expected = self.by_name(pu.interpret(self.outputs, **arguments))

    def by_name(self, arrays):
        return {name: row for names, array in zip(self.rows, arrays) for name, row in zip(names, array)}

    def check(self, device, target):
        program = pu.build(self.outputs, schedule=pu.Schedule(), target=target)
        self.compare(self.by_name(Executable(program, device)(**self.arguments)))

    def compare(self, found, positions=slice(None), exact=False):
        faults = []
        for name, row in found.items():
            expected = self.expected[name][positions]
            operands = [array[positions] for array in self.arguments.values()]
            ulps = 0 if exact or name != "truediv" else 3
            wrong = differences(row, expected, ulps) & (~outside_vulkan_division(operands[-1]) if ulps else True)
            faults += [f"{name}{[a[i] for a in operands]}: {row[i]}, not {expected[i]}" for i in wrong.nonzero()[0][:1]]
        assert not faults, "\n".join(faults)


def outside_vulkan_division(divisor):
    """Vulkan promises nothing for a finite divisor whose reciprocal is a subnormal f32."""
    magnitude = np.abs(divisor.astype(np.float64))
    return (magnitude > 2.0**126) & np.isfinite(magnitude)


def by_position(position, values):
    return reduce(lambda rest, item: pu.select(position == item[0], item[1], rest), enumerate(values), values[0])


def refused_if_lacking(target, dtype):
    """f64 is the one type that isn't emulated."""
    lacking = dtype is pu.f64 and "float64" not in target.features
    return pytest.raises(pu.UnsupportedError, match="Cast to f32") if lacking else nullcontext()


@cache
def operation_table(dtype):
    left, right = operand_pairs(dtype, 2000)
    a, b = (pu.Input(name, dtype, (len(left),))[X] for name in "ab")
    return Table(operations(a, b) | known_range_operations(a, b), len(left), {"a": left, "b": right})


def cast_operands(dtype):
    edges = np.array(edge_values(dtype), dtype.numpy)
    return np.concatenate([edges, random_values(dtype, 1000 - len(edges), np.random.default_rng(1))])


@cache
def cast_table(dtype, with_f64):
    """Casts to `dtype` from every type, and back out of it at once, which drivers like to skip."""
    sources = [source for source in ALL if with_f64 or source is not pu.f64]
    values = {source: pu.Input(f"from_{source}", source, (1000,))[X] for source in sources}
    casts = {f"cast {source}": pu.cast(dtype, value) for source, value in values.items()}
    for source, value in values.items():
        if source.bits == dtype.bits and pu.bool_ not in (source, dtype) and not dtype.is_float:
            casts[f"bitcast {source}"] = pu.bitcast(dtype, pu.select(value == value, value, 1))
        if source.is_float and source is not dtype:
            casts[f"through {source}"] = pu.cast(dtype, pu.cast(source, values[dtype]))
    if dtype.is_float:
        # Clearing the exponent's top bit and setting its next leaves no NaN, whose payload may change.
        bits = values[integer_type(dtype.bits, False)]
        casts["bitcast"] = pu.bitcast(dtype, bits >> 2 | 1 << dtype.bits - 3 | bits << dtype.bits - 1)
    return Table(casts, 1000, {f"from_{source}": cast_operands(source) for source in sources})


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_operations(machine, dtype):
    with refused_if_lacking(machine[1], dtype):
        operation_table(dtype).check(*machine)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_casts(machine, dtype):
    with refused_if_lacking(machine[1], dtype):
        cast_table(dtype, dtype is pu.f64 or "float64" in machine[1].features).check(*machine)


@pytest.mark.parametrize("dtype", [pu.i8, pu.i64, pu.u64, pu.f16, pu.bf16, pu.f64], ids=str)
def test_casts_with_floats_but_no_other_feature(device, dtype):
    """f64 meets emulated integers, and f16 has no known rounding mode."""
    features = device.target.features & {"float16", "float64", "preserve_nan16", "preserve_nan32", "preserve_nan64"}
    target = pu.Target(features=features, max_storage_buffers=device.target.max_storage_buffers)
    with refused_if_lacking(target, dtype):
        cast_table(dtype, dtype is pu.f64 or "float64" in features).check(device, target)


def test_constants(machine):
    device, target = machine
    dtypes = [dtype for dtype in ALL if dtype is not pu.f64 or "float64" in target.features]
    arrays = [np.array(edge_values(dtype), dtype.numpy)[::4] for dtype in dtypes]
    outputs = [pu.Func(f"out_{dtype}", shape=array.shape) for dtype, array in zip(dtypes, arrays)]
    for output, dtype, array in zip(outputs, dtypes, arrays):
        output[X] = by_position(X, [literal(dtype, value) for value in array])
    for found, expected in zip(Executable(pu.build(outputs, schedule=pu.Schedule(), target=target), device)(), arrays):
        assert not differences(found, expected).any(), expected.dtype


def literal(dtype, value):
    return pu.Expr(const(dtype, float(value) if dtype.is_float else value.item()))


def folded(expression):
    node = Rewriter(lambda node, args: rebuild(node, args) if args else node)(expression.node)
    assert node.op is Op.CONST
    return node.value


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_folded_operations(dtype):
    table = operation_table(dtype)
    left, right = table.arguments.values()
    positions = np.random.default_rng(2).permutation(len(left))[:250]
    rows = [operations(literal(dtype, left[i]), literal(dtype, right[i])) for i in positions]
    found = {name: np.array([folded(row[name]) for row in rows], rows[0][name].dtype.numpy) for name in rows[0]}
    table.compare(found, positions, exact=True)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_folded_casts(dtype):
    table, positions = cast_table(dtype, True), slice(160)
    found = {}
    for source in ALL:
        values = [folded(pu.cast(dtype, literal(source, x))) for x in table.arguments[f"from_{source}"][positions]]
        found[f"cast {source}"] = np.array(values, dtype.numpy)
    table.compare(found, positions)


def test_f64_is_refused_with_a_fix():
    out = pu.Func("out", shape=(4,))
    out[X] = pu.Input("a", pu.f64, (4,))[X] + 1
    with pytest.raises(pu.UnsupportedError, match="Cast to f32"):
        pu.build(out, target=pu.Target.portable())
