"""Draws a random graph from a seed, by running each candidate statement on the tensors of every call."""

import math
import random
import warnings
from dataclasses import dataclass, replace
from itertools import compress

import torch

from .eager import begin_call, evaluate, execute, largest, new_module
from .program import BREAK, Call, ErrorBound, Line, RandomGraph, tensor_names
from .rules import FAMILIES, FLOATS, INTEGERS, Rounding, overlaps_itself

_SMALL_EXTENTS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12)
_LARGE_EXTENTS = (16, 17, 32, 33, 48, 64, 100, 129, 256, 300)
_LAYOUTS = ("reversed", "channels_last", "strided", "offset", "expanded")
_MOST_ELEMENTS = 200_000
_LARGEST_FLOAT = 2000  # far from where f16 overflows
# What PyTorch raises for an invalid statement, and what a rule raises if it has nothing to choose from.
INVALID = (RuntimeError, IndexError, ValueError, TypeError, KeyError, AssertionError, ZeroDivisionError, OverflowError)


def draw(seed, frontend=None, target=None):
    rng = random.Random(seed)
    drawn = rng.choice(["nn.compile", "torch.compile"]), rng.choice(["native", "gpu", "gpu", "portable"])
    with warnings.catch_warnings(action="ignore"):
        return Draft(rng, seed, frontend or drawn[0], target or drawn[1]).finished()


@dataclass(frozen=True)
class NamedTensor:
    """A tensor's name, and its value in each call."""

    name: str
    values: list

    def __str__(self):
        return self.name

    @property
    def ndim(self):
        return self.values[0].ndim

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def storages(self):
        return {value.untyped_storage()._cdata for value in self.values}

    def fixed(self, axis):
        """The extent of an axis. Raises ValueError if it differs between calls."""
        (extent,) = {value.shape[axis] for value in self.values}
        return extent


class Draft:
    """A graph that is being drawn. Rules make their choices through its public methods."""

    def __init__(self, rng, seed, frontend, target):
        self._rng, self._is_jit = rng, frontend == "torch.compile"
        self.float_type = self.pick(torch.float32, torch.float32, *FLOATS)
        if self.chance(0.04) and target != "portable":
            self.float_type = torch.float64
        grad_mode = self.pick("no_grad", "no_grad", "inference_mode", "enable_grad" if self._is_jit else "no_grad")
        dynamic_axes, calls, buffers = self._draw_signature()
        dynamic = (self.pick(True, None) if any(dynamic_axes) else False) if self._is_jit else dynamic_axes
        self._graph = RandomGraph(seed, frontend, target, grad_mode, dynamic, calls, buffers)
        self._names = self._graph.parameters + [f"self.{name}" for name, _ in buffers]
        # A later statement may leave a rounded value in a buffer for the next call to read.
        self._inexact = {f"self.{name}" for name, _ in buffers}
        self._replay()

    def _draw_signature(self):
        """The arguments are cut from the trailing axes of one shape, so that they broadcast."""
        shape = [self.pick(*_SMALL_EXTENTS) for _ in range(self.pick(1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5))]
        for _ in range(self.pick(0, 0, 0, 1, 2, 3)):
            axis, extent = self._rng.randrange(len(shape)), self.pick(*_LARGE_EXTENTS)
            if math.prod(shape) // shape[axis] * extent <= _MOST_ELEMENTS // 4:
                shape[axis] = extent
        varying = [axis for axis in self.shuffled(range(len(shape)))[: self.pick(0, 0, 1, 1, 2)] if shape[axis] > 1]
        shapes = [shape]
        for _ in range(self.pick(1, 2) if varying else 0):
            other = [self.pick(0, 1, 1, 2, 3, n - 1, n + 1, n + 3, 2 * n) for n in shape]
            shapes.append([other[axis] if axis in varying else n for axis, n in enumerate(shape)])
        shapes.append(shape)  # The last call compiles nothing, so it shows what each call does on the CPU.

        skipped = [0] + [self.pick(0, 0, self._rng.randint(0, len(shape))) for _ in range(self.pick(0, 1, 1, 2))]
        dtypes = [self._draw_dtype() for _ in skipped]
        layouts = [self._draw_layout() for _ in skipped]
        calls = []
        for sizes in shapes:
            given = [self._draw_layout() if sizes is not shape and self.chance(0.2) else each for each in layouts]
            calls.append(Call(tuple(self._data(sizes[n:], *kind) for n, *kind in zip(skipped, dtypes, given))))
        if self.chance(0.15):
            given = [self._draw_layout() for _ in skipped]
            calls.insert(1, Call(tuple(self._data(shape[n:], *kind) for n, *kind in zip(skipped, dtypes, given))))
        steady = [1 if axis in varying else n for axis, n in enumerate(shape)]
        buffers = [(f"b{n}", self._data(steady[n:], self._draw_dtype())) for n in range(self.pick(0, 0, 0, 1, 2))]
        return tuple(tuple(axis - n for axis in sorted(varying) if axis >= n) for n in skipped), tuple(calls), buffers

    def _draw_dtype(self):
        return self.float_type if self.chance(0.75) else self.pick(*FLOATS, *INTEGERS, torch.bool)

    def _draw_layout(self):
        return self.pick(*_LAYOUTS) if self.chance(0.35) else "dense"

    def _data(self, shape, dtype, layout="dense"):
        ending = "" if layout == "dense" else f", {layout!r}"
        return f"data({self._rng.randrange(1000)}, {list(shape)}, {dtype}{ending})"

    def pick(self, *options):
        return self._rng.choice(options)

    def chance(self, probability):
        return self._rng.random() < probability

    def shuffled(self, items):
        return self._rng.sample(list(items), len(items))

    def axis(self, x):
        return self._rng.randrange(x.ndim) - self.pick(0, x.ndim)

    def scalar(self, x):
        """A number to combine with `x`. For an integer type, it is sometimes beyond the narrow ones."""
        if x.dtype.is_floating_point:
            return self.pick(0, 1, 2, -1, 0.5, -1.5, 0.25, 3.0, 0.1)
        return self.pick(0, 1, 2, 3, -1, -3, 7, 100, 200, -200, 300, 70000)

    def tensor(self, *dtypes):
        """Any tensor of one of these types. Recent ones are likelier, so that chains grow long."""
        return self._recent(self._variables(dtypes))

    def partner(self, x, *dtypes):
        """A tensor that broadcasts with `x`."""
        fitting = [y for y in self._variables(dtypes) if all(map(_broadcast, x.values, y.values))]
        return self.pick(*([y for y in fitting if y.name != x.name] or fitting))

    def mask(self, x):
        y = self.pick(*[y for y in self._variables(()) if self._is_exact(y) and _fits_into(y, x)])
        return y if y.dtype is torch.bool else f"({y} > {self.pick(0, 1)})"

    def source(self, x):
        """A tensor to write into `x`. PyTorch leaves a write undefined if the two overlap, so then it is a copy."""
        y = self.pick(*[y for y in self._variables(()) if _fits_into(y, x) and torch.can_cast(y.dtype, x.dtype)])
        return f"{y}.clone()" if x.storages & y.storages else y

    def weight(self, shape, dtype):
        if not dtype.is_floating_point or math.prod(shape) > _MOST_ELEMENTS:
            raise ValueError("no such weight")
        name = f"w{len(self._graph.members)}"
        self._graph = replace(self._graph, members=(*self._graph.members, (name, self._data(shape, dtype))))
        with torch.inference_mode(False):
            execute(self._graph.member_lines()[-1], self._calls[0])
        return f"self.{name}"

    def _recent(self, variables):
        return variables[-1] if self.chance(0.55) else self.pick(*variables)

    def _variable(self, name):
        return NamedTensor(name, [evaluate(name, variables) for variables in self._calls])

    def _variables(self, dtypes):
        return [x for x in map(self._variable, self._names) if not dtypes or x.dtype in dtypes]

    def _is_exact(self, x):
        """Whether every correct evaluation gives `x` the same bits. A write through any view of it can end that."""
        return not x.dtype.is_floating_point or not any(x.storages & self._variable(y).storages for y in self._inexact)

    def _replay(self):
        module = new_module(self._graph)
        with getattr(torch, self._graph.grad_mode)():
            self._calls = [begin_call(self._graph, call, module) for call in self._graph.calls]
            for variables in self._calls:
                for statement in self._graph.statements:
                    execute(statement.text, variables)

    def finished(self):
        length = self._rng.randint(3, 10)
        for _ in range(20 * length):
            if len(self._graph.statements) >= length:
                break
            if self._is_jit and self._graph.statements and self.chance(0.03):
                self._append(Line(BREAK))
            (rules,) = self._rng.choices(*zip(*FAMILIES))
            with getattr(torch, self._graph.grad_mode)():
                self._try(self.pick(*rules))
        return self._with_outputs()

    def _append(self, statement):
        self._graph = replace(self._graph, statements=(*self._graph.statements, statement))

    def _try(self, rule):
        x = self.tensor()
        if rule.writes and (self.chance(0.4) or any(map(overlaps_itself, x.values))):
            x = self.pick(*self._variables(()))
        if rule.writes and any(map(overlaps_itself, x.values)):
            return
        try:
            line = rule.line(self, x)
        except INVALID:
            return
        are_exact = all(self._is_exact(self._variable(name)) for name in tensor_names(line))
        if rule.rounding is Rounding.JUMPS and not are_exact:
            return
        target = x.name if rule.writes else f"t{len(self._graph.statements)}"
        text = line if rule.writes else f"{target} = {line}"
        if not self._runs_well(text, target):
            if rule.writes:
                self._replay()
            return
        error = _error(rule.rounding, are_exact, self._variable(target).values)
        self._append(Line(text, target, error))
        if not rule.writes:
            self._names.append(target)
        if error is not ErrorBound.NONE or not are_exact:
            self._inexact.add(target)

    def _runs_well(self, text, target):
        """Runs a candidate in every call. If it fails only at other sizes than the first, we sometimes keep it."""
        are_valid = [_runs(text, variables) for variables in self._calls]
        if not (are_valid[0] and are_valid[-1]) or not (all(are_valid) or self.chance(0.25)):
            return False
        valid = list(compress(self._calls, are_valid))
        if not _are_usable([evaluate(target, variables) for variables in valid]):
            return False
        graph, self._calls = self._graph, valid
        invalid = [call for call, is_valid in zip(graph.calls, are_valid) if not is_valid]
        self._graph = replace(
            graph, calls=tuple(compress(graph.calls, are_valid)), invalid_calls=(*graph.invalid_calls, *invalid)
        )
        return True

    def _with_outputs(self):
        """Every tensor that nothing reads is returned, and some others."""
        graph = self._graph
        read = {name for each in graph.statements if each.is_definition for name in each.operands}
        outputs = [name for name in self._names if (name.startswith("t") and name not in read) or self.chance(0.15)]
        used = {name for each in graph.statements for name in each.names} | set(outputs)
        members = tuple(member for member in graph.members if f"self.{member[0]}" in used)
        calls, weights = graph.calls, [name for name, _ in members if name.startswith("w")]
        if self._is_jit and weights and self.chance(0.25):
            calls = (*calls[:-1], replace(calls[-1], negated=self.pick(*weights)), calls[-1])
        return replace(graph, outputs=tuple(outputs or self._names[-1:]), members=members, calls=calls)


def _runs(text, variables):
    try:
        execute(text, variables)
    except INVALID:
        return False
    return True


def _are_usable(values):
    """Whether a tensor is small enough in every call, and has finite elements in the first."""
    if not values[0].numel() or any(each.ndim > 5 or each.numel() > _MOST_ELEMENTS for each in values):
        return False
    if not values[0].is_floating_point():
        return True
    return bool(values[0].isfinite().all()) and max(map(largest, values)) <= _LARGEST_FLOAT


def _broadcast(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(reversed(a.shape), reversed(b.shape)))


def _fits_into(y, x):
    return all(
        b.ndim <= a.ndim and all(n in (1, m) for m, n in zip(reversed(a.shape), reversed(b.shape)))
        for a, b in zip(x.values, y.values)
    )


def _error(rounding, are_operands_exact, results):
    dtype = results[0].dtype
    if not dtype.is_floating_point or rounding in (Rounding.MOVES, Rounding.JUMPS):
        return ErrorBound.NONE
    match rounding:
        case Rounding.CONVERTS:
            return ErrorBound.NONE if are_operands_exact else ErrorBound.RELATIVE
        case Rounding.ARITHMETIC:
            return ErrorBound.NONE if are_operands_exact and all(map(_has_few_bits, results)) else ErrorBound.RELATIVE
        case Rounding.INTERPOLATES:
            return ErrorBound.POSITIONAL
        case Rounding.SUMS if are_operands_exact and dtype is torch.float32 and all(map(_has_few_bits, results)):
            return ErrorBound.NONE
    return ErrorBound.RELATIVE if rounding is Rounding.FUNCTION else ErrorBound.ABSOLUTE


def _has_few_bits(tensor):
    """Whether all elements are small multiples of 1/64, which a result that was rounded is unlikely to be."""
    scaled = tensor.detach().double() * 64
    most = 2**16 if tensor.dtype is torch.float32 else 2**8
    return bool(((scaled == scaled.round()) & (scaled.abs() <= most)).all())
