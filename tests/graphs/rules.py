"""The statements that graphs are drawn from.

A rule takes the draft of a graph and one of its tensors, `x`, and gives a line of Python. It need not check that the
line is valid: the draft runs it, and draws again if PyTorch raises an error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Rounding(Enum):
    """What a statement does to floats."""

    MOVES = 0  # It only moves or chooses elements.
    JUMPS = 1  # It is exact but not continuous, so its operands must be exact too.
    CONVERTS = 2  # It rounds once, in a way that is fully determined.
    ARITHMETIC = 3  # One addition or multiplication, which is exact while the numbers have few bits.
    FUNCTION = 4  # It has a small relative error.
    SUMS = 5  # It adds many terms in any order, which is exact in f32 while they have few bits.
    MIXES = 6  # It has a small absolute error.
    INTERPOLATES = 7  # It reads between elements, at a position that is itself rounded.


@dataclass(frozen=True)
class Rule:
    line: Callable
    rounding: Rounding
    writes: bool = False  # whether the line is a statement that changes `x`, and not an expression


def _rules(rounding, *lines, writes=False):
    return [Rule(line, rounding, writes) for line in lines]


def overlaps_itself(tensor):
    """Whether two elements may lie at one address, as they do after `expand` or `unfold`."""
    span = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape)):
        if extent > 1 and stride < span:
            return True
        span += stride * max(extent - 1, 0)
    return False


def _select_scatter(d, x, axis):
    """Eager mode's copy of overlapping windows still overlaps, so it changes other elements than its manual says."""
    base = f"{x}.contiguous()" if any(map(overlaps_itself, x.values)) else x
    return f"{base}.select_scatter({x}.select({axis}, 0), {axis}, -1)"


def _pixel_shuffle(d, x):
    """Eager mode gives an empty tensor back in its old shape, which is not the documented one."""
    line = f"F.pixel_{d.pick('shuffle', 'unshuffle')}({x}, 2)"
    return line if all(each.numel() for each in x.values) else f"{x}.clone()"


def _subscript(d, x):
    entries = [":", ":", "1:", ":-1", "1:-1", "::2", "1::3", "-2:", ":3", "0", "-1", "1"]
    chosen = [d.pick(*entries, f": {x}.shape[{axis}] // 2") for axis in range(d.pick(*range(x.ndim)) + 1)]
    return ", ".join(chosen if d.chance(0.7) or len(chosen) == x.ndim else ["...", d.pick(*entries)])


def _split_axis(d, x):
    axis = d.axis(x)
    return f"{x}.unflatten({axis}, {d.pick((-1, 2), (2, -1), (-1, 3), (3, -1), (1, -1), (-1, 4))})"


def _short_axis(d, x):
    """Tracing takes long over an operator with thousands of results."""
    return d.pick(*[axis for axis in range(x.ndim) if all(value.shape[axis] <= 32 for value in x.values)])


def _sorted_axis(d, x):
    """It is seldom dynamic, since that takes a kernel for each of the 31 bits of a size."""
    axis = d.axis(x)
    if d.chance(0.9):
        x.fixed(axis)
    return axis


def _reshuffle(d, x):
    first, second = (d.shuffled(range(x.ndim)) for _ in range(2))
    return f"{x}.permute({first}).reshape([{', '.join(f'{x}.shape[{axis}]' for axis in second)}])"


def _indices(d, x, axis):
    """Positions along an axis, some of them repeated."""
    extent = f"{x}.shape[{axis}]"
    return f"torch.arange({d.pick(extent, 3, f'{extent} + 1')}) * {d.pick(1, 2, 5)} % {extent}"


def _along(line):
    return lambda d, x: line(d, x, d.axis(x))


def _reduction(d, x, *names):
    dims = d.pick(d.axis(x), d.axis(x), d.shuffled(range(x.ndim))[:2], list(range(x.ndim)))
    return f"{x}.{d.pick(*names)}({dims}, keepdim={d.chance(0.5)})"


def _pad(d, x):
    mode = d.pick("constant", "constant", "reflect", "replicate", "circular")
    if mode == "constant":
        margins = [d.pick(0, 1, 2, -1, f"{x}.shape[-1] % 2") for _ in range(2 * d.pick(1, min(x.ndim, 2)))]
        return f"F.pad({x}, [{', '.join(map(str, margins))}], value={d.scalar(x)})"
    return f"F.pad({x}, {[d.pick(0, 1, 2) for _ in range(2 * max(x.ndim - 2, 1))]}, {mode!r})"


def _spatial_rank(d, x):
    return d.pick(*[rank for rank in (x.ndim - 2, x.ndim - 2, x.ndim - 1) if 1 <= rank <= 3])


def _pool(d, x, kind):
    size = d.pick(2, 2, 3)
    options = f"{size}, {d.pick(1, 2, 3)}, {d.pick(0, 1)}, ceil_mode={d.chance(0.4)}"
    if kind == "avg":
        options += f", count_include_pad={d.chance(0.5)}"
    return f"F.{kind}_pool{_spatial_rank(d, x)}d({x}, {options})"


def _adaptive_pool(d, x, kind):
    rank = _spatial_rank(d, x)
    return f"F.adaptive_{kind}_pool{rank}d({x}, {[d.pick(1, 2, 3, 5) for _ in range(rank)]})"


def _resize(d, x, mode):
    if d.chance(0.5):
        amount = f"scale_factor={d.pick(2, 2.0, 0.5, 1.25, 1.5, 3, 0.75, 1.7, 2.25, 1.1)}"
    else:
        sizes = [d.pick(3, 8, f"{x}.shape[{axis}] + 2", f"{x}.shape[{axis}] * 2") for axis in range(2, x.ndim)]
        amount = f"size=[{', '.join(map(str, sizes))}]"
    corners = "" if mode.startswith("nearest") else f", align_corners={d.chance(0.3)}"
    return f"F.interpolate({x}, {amount}, mode={mode!r}{corners})"


def _smooth_resize(d, x):
    return _resize(d, x, d.pick(*{3: ["linear"], 4: ["bilinear", "bilinear", "bicubic"], 5: ["trilinear"]}[x.ndim]))


def _convolution(d, x):
    rank = _spatial_rank(d, x)
    channels, window = x.fixed(-rank - 1), [d.pick(1, 2, 3, 3) for _ in range(rank)]
    groups = d.pick(1, 1, channels)
    outputs = groups * d.pick(1, 2) if groups > 1 else d.pick(1, 3, 8, 16)
    bias = d.weight([outputs], x.dtype) if d.chance(0.6) else None
    options = f"{bias}, stride={d.pick(1, 1, 2)}, padding={d.pick(0, 1)}, dilation={d.pick(1, 1, 2)}, {groups=}"
    if d.chance(0.2):
        return f"F.conv_transpose{rank}d({x}, {d.weight([channels, outputs // groups, *window], x.dtype)}, {options})"
    return f"F.conv{rank}d({x}, {d.weight([outputs, channels // groups, *window], x.dtype)}, {options})"


def _linear(d, x):
    outputs = d.pick(1, 4, 7, 16, 32)
    bias = d.weight([outputs], x.dtype) if d.chance(0.6) else None
    return f"F.linear({x}, {d.weight([outputs, x.fixed(-1)], x.dtype)}, {bias})"


def _affine(d, x, axis):
    return ", ".join(d.weight([x.fixed(axis)], x.dtype) for _ in range(2))


def _size(d, x):
    extent = f"{x}.shape[{d.axis(x)}]"
    return d.pick(extent, f"({extent} // 2)", f"({extent} % 3)", f"({extent} - 4)", f"{x}.numel()")


def _rebind_buffer(d, x):
    """Views that were made earlier must keep the old values."""
    if not x.name.startswith("self."):
        raise ValueError("not a buffer")
    return f"{x} = {x}.flip({d.axis(x)})"


_VIEWS = _rules(
    Rounding.MOVES,
    lambda d, x: f"{x}.transpose({d.axis(x)}, {d.axis(x)})",
    lambda d, x: f"{x}.permute({d.shuffled(range(x.ndim))})",
    lambda d, x: f"{x}[{_subscript(d, x)}]",
    lambda d, x: f"{x}[{_subscript(d, x)}]",
    lambda d, x: f"{x}[{_subscript(d, x)}]",
    lambda d, x: f"{x}.unsqueeze({d.pick(0, -1, min(x.ndim, 1))})",
    lambda d, x: f"{x}.squeeze({d.pick('', d.axis(x), d.axis(x))})",
    lambda d, x: f"{x}.flatten({d.pick('', d.axis(x), f'0, {d.axis(x)}')})",
    lambda d, x: f"{x}.{d.pick('view', 'reshape')}({d.pick('-1', f'{x}.shape[0], -1', f'-1, {x}.shape[-1]', '2, -1')})",
    lambda d, x: f"{x}.reshape({d.tensor()}.shape)",
    lambda d, x: f"{x}.unsqueeze(0).expand({d.pick(2, 3, f'{x}.shape[0]')}, *{x}.shape)",
    lambda d, x: f"{x}.expand_as({d.partner(x)})",
    lambda d, x: f"{x}.diagonal({d.pick(0, 1, -1)}, {d.axis(x)}, {d.axis(x)})",
    lambda d, x: f"{x}.unfold({d.axis(x)}, {d.pick(1, 2, 3)}, {d.pick(1, 2, 3)})",
    lambda d, x: f"{x}.{d.pick('chunk', 'tensor_split')}({d.pick(2, 3)}, {d.axis(x)})[{d.pick(0, 1, -1)}]",
    lambda d, x: f"{x}.{d.pick('unbind(', 'split(2, ', 'split(3, ')}{_short_axis(d, x)})[{d.pick(0, 1, -1)}]",
    lambda d, x: f"{x}.narrow({d.axis(x)}, {d.pick(0, 1, -2)}, {d.pick(1, 2)})",
    lambda d, x: f"{x}.{d.pick('contiguous()', 'detach()', 'contiguous(memory_format=torch.channels_last)')}",
    lambda d, x: f"{x}.as_strided({d.pick('[2, 2], [1, 2]', '[3], [2], 1', f'{x}.shape[-1:], [1]')})",
    lambda d, x: f"{x}.movedim({d.axis(x)}, {d.axis(x)})",
    _split_axis,
    _reshuffle,
)

_COPIES = _rules(
    Rounding.MOVES,
    lambda d, x: f"{x}.clone()",
    lambda d, x: f"{x}.flip({d.axis(x)})",
    lambda d, x: f"{x}.roll({d.pick(1, -2, 5, _size(d, x))}, {d.axis(x)})",
    lambda d, x: f"{x}.repeat({[d.pick(1, 1, 2) for _ in range(x.ndim)]})",
    lambda d, x: f"{x}.repeat_interleave(2, {d.axis(x)})",
    lambda d, x: f"{x}.{d.pick('tril', 'triu')}({d.pick(0, 1, -1)})",
    _pixel_shuffle,
    lambda d, x: f"F.unfold({x}, 2, padding={d.pick(0, 1)}, stride={d.pick(1, 2)})",
    lambda d, x: f"torch.{d.pick('zeros_like', 'ones_like')}({x})",
    lambda d, x: f"torch.full_like({x}, {d.scalar(x)})",
    lambda d, x: f"torch.arange({x}.shape[-1], dtype={d.pick(torch.int64, torch.int32, torch.float32)})",
    _along(lambda d, x, axis: f"{x}.index_select({axis}, {_indices(d, x, axis)})"),
    lambda d, x: f"{x}[{_indices(d, x, 0)}]",
    lambda d, x: f"{x}[..., {_indices(d, x, -1)} - 1]",
    lambda d, x: f"{x}.gather(-1, {d.partner(x, *INTEGERS)}.long() % {x}.shape[-1])",
    lambda d, x: f"F.one_hot({d.tensor(*INTEGERS)}.long() % 3, 3)",
    lambda d, x: f"torch.diag_embed({x})",
    lambda d, x: f"{x}.new_full([{x}.shape[0], 2], {d.scalar(x)})",
    _along(_select_scatter),
    _pad,
    _pad,
) + _rules(
    Rounding.CONVERTS,
    lambda d, x: f"torch.cat([{x}, {d.partner(x)}], {d.axis(x)})",
    lambda d, x: f"torch.cat([{x}, {d.partner(x)}, {x}], {d.axis(x)})",
    lambda d, x: f"torch.stack([{x}, {d.partner(x)}], {d.axis(x)})",
    lambda d, x: f"{x}.to({d.pick(*[dtype for dtype in FLOATS if dtype is not x.dtype])})",
    lambda d, x: f"{x}.to({d.pick(*[dtype for dtype in FLOATS if dtype is not x.dtype])})",
)

_ELEMENTWISE = [
    *_rules(
        Rounding.MOVES,
        lambda d, x: f"{x}.{d.pick('relu', 'abs', 'neg')}()",
        lambda d, x: f"{x}.masked_fill({d.mask(x)}, {d.scalar(x)})",
        lambda d, x: f"F.hardtanh({x}, {d.scalar(x)}, {d.scalar(x)})",
    ),
    *_rules(
        Rounding.CONVERTS,
        lambda d, x: f"{x}.clamp({d.scalar(x)}, {d.pick(None, d.scalar(x))})",
        lambda d, x: f"torch.{d.pick('maximum', 'minimum')}({x}, {d.partner(x)})",
        lambda d, x: f"torch.where({d.mask(x)}, {x}, {d.pick(d.partner(x), d.scalar(x))})",
    ),
    *_rules(
        Rounding.ARITHMETIC,
        lambda d, x: f"{x} {d.pick('+', '-', '*')} {d.partner(x)}",
        lambda d, x: f"{x} {d.pick('+', '-', '*')} {d.partner(x)}",
        lambda d, x: f"{x} {d.pick('+', '-', '*')} {d.partner(x)}",
        lambda d, x: f"{x} * {d.pick(d.scalar(x), _size(d, x), 0.5)}",
        lambda d, x: f"{x} ** 2",
    ),
    *_rules(
        Rounding.SUMS,
        lambda d, x: f"{x} {d.pick('+', '-')} {d.pick(d.scalar(x), _size(d, x))}",
        lambda d, x: f"{d.scalar(x)} - {x}",
        lambda d, x: f"torch.add({x}, {d.partner(x)}, alpha={d.pick(2, -3)})",
        lambda d, x: f"{x} + 1 if {x}.shape[{d.axis(x)}] {d.pick('% 2', '> 4', '== 1')} else {x} * 2",
    ),
    *_rules(
        Rounding.FUNCTION,
        lambda d, x: f"{x}.{d.pick('exp', 'tanh', 'sigmoid', 'erf', 'atan', 'expm1')}()",
        lambda d, x: f"({x}.abs() + 1).{d.pick('sqrt', 'rsqrt', 'reciprocal')}()",
        lambda d, x: f"{x} / {d.pick(3, 0.7, f'({d.partner(x)}.abs() + 1)', f'({x}.shape[-1] + 1)')}",
        lambda d, x: f"F.{d.pick('silu', 'leaky_relu', 'softplus')}({x})",
    ),
    *_rules(
        Rounding.MIXES,
        lambda d, x: f"F.{d.pick('gelu', 'hardswish', 'elu', 'mish', 'logsigmoid')}({x})",
        lambda d, x: f"{x}.{d.pick('sin', 'cos')}()",
        lambda d, x: f"torch.lerp({x}, {d.partner(x)}, 0.25)",
    ),
    *_rules(
        Rounding.JUMPS,
        lambda d, x: f"{x} {d.pick('<', '<=', '==', '!=', '>')} {d.pick(d.partner(x), d.scalar(x), _size(d, x))}",
        lambda d, x: f"{x}.{d.pick('floor', 'ceil', 'round', 'trunc', 'sign', 'logical_not')}()",
        lambda d, x: f"{x}.to({d.pick(torch.bool, *(INTEGERS[:2] if x.dtype.is_floating_point else INTEGERS))})",
        lambda d, x: f"{x} {d.pick('//', '%')} {d.pick(2, -4) if x.dtype.is_floating_point else d.pick(3, -5, 7)}",
        lambda d, x: f"{x} {d.pick('&', '|', '^')} {d.pick(d.partner(x), d.scalar(x))}",
        lambda d, x: f"F.threshold({x}, {d.scalar(x)}, {d.scalar(x)})",
    ),
]

_REDUCTIONS = [
    *_rules(
        Rounding.MOVES,
        lambda d, x: _reduction(d, x, "amax", "amin"),
        # Eager mode's median along an expanded axis is 0, whatever the elements are.
        lambda d, x: f"{x}.{d.pick('sort', 'contiguous().median')}({_sorted_axis(d, x)}).values",
        lambda d, x: f"{x}.cummax({d.axis(x)}).values",
        lambda d, x: f"{x}.topk({d.pick(1, 2)}, {_sorted_axis(d, x)}).values",
    ),
    *_rules(
        Rounding.JUMPS,
        lambda d, x: f"{x}.{d.pick('argmax', 'argmin')}({d.pick('', d.axis(x), d.axis(x))})",
        lambda d, x: _reduction(d, x, "any", "all"),
        lambda d, x: f"{x}.{d.pick('max', 'min', 'cummin')}({d.axis(x)}).indices",
        lambda d, x: f"{x}.argsort(dim={_sorted_axis(d, x)}, descending={d.chance(0.5)}, stable=True)",
    ),
    *_rules(
        Rounding.SUMS,
        lambda d, x: _reduction(d, x, "sum"),
        lambda d, x: _reduction(d, x, "sum"),
        lambda d, x: f"{x}.cumsum({d.axis(x)})",
        lambda d, x: f"{x}.diff(dim={d.axis(x)})",
        lambda d, x: f"{x}.scatter_add(-1, {d.partner(x, *INTEGERS)}.long() % {x}.shape[-1], {x})",
        _along(lambda d, x, axis: f"{x}.index_add({axis}, torch.arange({x}.shape[{axis}]) // 2, {x})"),
    ),
    *_rules(
        Rounding.MIXES,
        lambda d, x: _reduction(d, x, "mean"),
        lambda d, x: f"torch.linalg.vector_norm({x}, {d.pick(1, 2)}, {d.axis(x)})",
        lambda d, x: f"F.{d.pick('glu', 'normalize')}({x}, dim={d.axis(x)})",
        lambda d, x: _reduction(d, x, "logsumexp", "var", "std"),
        lambda d, x: f"{x}.{d.pick('softmax', 'softmax', 'log_softmax')}({d.axis(x)})",
    ),
]

_LAYERS = [
    *_rules(
        Rounding.MOVES,
        lambda d, x: _pool(d, x, "max"),
        lambda d, x: _adaptive_pool(d, x, "max"),
        lambda d, x: _resize(d, x, d.pick("nearest", "nearest-exact")),
        lambda d, x: f"F.embedding({d.tensor(*INTEGERS)}.long() % 5, {d.weight([5, d.pick(3, 8)], d.float_type)})",
    ),
    *_rules(
        Rounding.SUMS,
        _linear,
        _linear,
        _convolution,
        _convolution,
        lambda d, x: f"{x} @ {d.partner(x, x.dtype)}.transpose(-1, -2)",
        lambda d, x: f"{x}.transpose(-1, -2) @ {d.partner(x, x.dtype)}",
        lambda d, x: f"torch.einsum('...i,...i->...', {x}, {d.partner(x, x.dtype)})",
    ),
    *_rules(Rounding.INTERPOLATES, _smooth_resize),
    # A large epsilon keeps a norm well conditioned where all its elements are nearly equal.
    *_rules(
        Rounding.MIXES,
        lambda d, x: _pool(d, x, "avg"),
        lambda d, x: _adaptive_pool(d, x, "avg"),
        lambda d, x: f"F.layer_norm({x}, {x}.shape[-{d.pick(1, 1, 2)}:], eps=0.1)",
        lambda d, x: f"F.layer_norm({x}, [{x.fixed(-1)}], {_affine(d, x, -1)}, eps=0.1)",
        lambda d, x: f"F.rms_norm({x}, [{x.fixed(-1)}], eps=0.1)",
        lambda d, x: f"F.group_norm({x}, {d.pick(1, 2, x.fixed(1))}, {_affine(d, x, 1)}, eps=0.1)",
        lambda d, x: f"F.batch_norm({x}, {_affine(d, x, 1)}.detach().abs(), {_affine(d, x, 1)}, eps=0.5)",
        lambda d, x: (
            f"F.scaled_dot_product_attention({x}, {d.partner(x, x.dtype)}, {d.partner(x, x.dtype)}, "
            f"is_causal={d.chance(0.4)})"
        ),
    ),
]

_WRITES = [
    *_rules(
        Rounding.MOVES,
        lambda d, x: f"{x}.{d.pick('relu_', 'neg_', 'abs_', 'zero_')}()",
        lambda d, x: f"{x}.{d.pick('fill_', 'clamp_min_', 'clamp_max_')}({d.scalar(x)})",
        lambda d, x: f"{x}[{_subscript(d, x)}] = {d.scalar(x)}",
        lambda d, x: f"{x}.masked_fill_({d.mask(x)}.clone(), {d.scalar(x)})",
        lambda d, x: f"{x}[{d.mask(x)}.clone()] = {d.scalar(x)}",
        _along(lambda d, x, axis: f"{x}.index_fill_({axis}, {_indices(d, x, axis)}, {d.scalar(x)})"),
        lambda d, x: f"{x}[1:] = {x}[:-1].clone()",
        lambda d, x: f"{x}[{_indices(d, x, 0)}] = {d.scalar(x)}",
        lambda d, x: f"{x}.{d.pick('tril_', 'triu_')}()",
        lambda d, x: f"{x}.diagonal(0, 0, -1).fill_({d.scalar(x)})",
        lambda d, x: f"{x}.chunk(2, {d.axis(x)})[-1].neg_()",
        lambda d, x: f"torch.neg({x}.flip(0), out={x})",
        _rebind_buffer,
        writes=True,
    ),
    *_rules(
        Rounding.CONVERTS,
        lambda d, x: f"{x}.copy_({d.source(x)})",
        lambda d, x: "{0}[{1}] = {2}[{1}]".format(x, _subscript(d, x), d.source(x)),
        writes=True,
    ),
    *_rules(
        Rounding.SUMS,
        lambda d, x: f"{x}.{d.pick('add_', 'sub_', 'mul_')}({d.source(x)})",
        lambda d, x: f"{x}.{d.pick('add_', 'sub_', 'mul_')}({d.source(x)})",
        lambda d, x: f"{x}.{d.pick('add_', 'mul_')}({d.scalar(x)})",
        lambda d, x: f"{x}[{_subscript(d, x)}] {d.pick('+=', '*=')} {d.pick(2, 3)}",
        lambda d, x: f"{x}.transpose(0, -1)[{d.pick('0', '1:', '::2')}].add_({d.pick(1, _size(d, x))})",
        lambda d, x: f"{x}.add_({d.tensor(x.dtype)}.sum())",
        writes=True,
    ),
    *_rules(Rounding.FUNCTION, lambda d, x: f"{x}.{d.pick('tanh_()', 'sigmoid_()', 'div_(3)')}", writes=True),
]

# Each family of rules, and how often it is drawn.
FAMILIES = [(_VIEWS, 5), (_COPIES, 3), (_ELEMENTWISE, 5), (_REDUCTIONS, 2), (_LAYERS, 5), (_WRITES, 4)]
