"""Attention in one kernel. Keys arrive a block at a time, and a running softmax is corrected as they do."""

from __future__ import annotations

import math

import numpy as np
import pumice as pu

from .common import VECTOR_BYTES, batch_vars, broadcast, require_equal, require_positive, require_rank, widened

i, j, e, rows, row = pu.vars("i j e rows row")
_LOG2_E = math.log2(math.e)
_REGISTERS_IN_SUBGROUP = 32 * 160  # for queries, scores and sums


class Attention:
    """`softmax(scale * query @ key.T + mask) @ value` over the last two axes, with f32 sums and statistics.

    The axis before those counts heads; where `key` and `value` have fewer, neighbouring heads of `query` share one. A
    bool `mask` is true where a key may be seen. With `causal`, query i sees keys 0 to i. A query that sees no key gives
    zeros, or NaN without `zero_unseen`. `block` is how many queries and keys are taken at a time, which changes results
    only by rounding. The result is called `name`, and has `dtype` or else the type of `query`.
    """

    def __init__(
        self, query: pu.Source, key: pu.Source, value: pu.Source, mask: pu.Source | None = None, *,
        scale: float | pu.Expr | None = None, causal: bool = False, block: tuple[int, int] = (128, 32),
        zero_unseen: bool = True, dtype: pu.DType | None = None, name: str = "out",
    ) -> None:  # fmt: skip
        _check_shapes(query, key, value, mask)
        require_positive("the sides of a block", *block)
        (*leading, queries, depth), (keys, width) = query.shape, value.shape[-2:]
        if not isinstance(depth, int) or not isinstance(width, int):
            raise pu.DefinitionError(f"heads of {depth} and {width} values don't fit in registers; give numbers")
        self._block, self._depth, self._width, self._dtype = block, _round_up(depth, 16), width, value.dtype
        self._batch = batch = batch_vars(len(leading))
        self._step = step = pu.RVar("step", (keys + block[1] - 1) // block[1])
        self._d, self._r = d, r = pu.RVar("d", self._depth), pu.RVar("r", block[1])
        scale = max(depth, 1) ** -0.5 if scale is None else scale

        # Logits count powers of two, unless scaling a mask to those could make a finite entry infinite.
        may_overflow = mask is not None and mask.dtype not in (pu.bool_, pu.f16)
        early, late = (1.0, _LOG2_E) if may_overflow else (_LOG2_E, 1.0)

        def func(name: str, *indices: pu.Var, value: pu.Expr | float) -> pu.Func:
            self._funcs[name] = pu.Func(name)
            self._funcs[name][(*batch, *indices)] = value
            return self._funcs[name]

        def logit(score: pu.Expr, position: pu.Expr) -> pu.Expr:
            score *= scale * early
            seen = (position < keys) & (position <= i) if causal else position < keys
            if mask is not None:
                entry = broadcast(mask, batch, _within(i, mask.shape[-2]), _within(position, mask.shape[-1]))
                seen, score = (
                    (seen & entry, score)
                    if mask.dtype is pu.bool_
                    else (seen, score + pu.cast(score.dtype, entry) * early)
                )
            return pu.select(seen, score, -math.inf)

        def advance(top: pu.Func, mass: pu.Func, mixed: pu.Func) -> tuple[pu.Func, ...]:
            position, at = step * block[1] + j, (*batch, i)
            keys_now = func("keys", j, e, value=_padded(key, leading, batch, position))
            values_now = func("values", j, e, value=_padded(value, leading, batch, position))
            scores = func("scores", i, j, value=pu.sum(widened(asked[(*at, d)]) * widened(keys_now[(*batch, j, d)]), d))
            logits = func("logits", i, j, value=logit(scores[(*at, j)], position))
            higher = func("higher", i, value=top[at])
            higher[at] = pu.maximum(higher[at], logits[(*at, r)])
            weights = func("weights", i, j, value=pu.fast_exp2((logits[(*at, j)] - higher[at]) * late))
            fade = pu.fast_exp2((top[at] - higher[at]) * late)
            heavier = func("heavier", i, value=mass[at] * fade)
            heavier[at] += weights[(*at, r)]
            remixed = func("remixed", i, e, value=mixed[(*at, e)] * fade)
            remixed[(*at, e)] += widened(pu.cast(value.dtype, weights[(*at, r)])) * widened(values_now[(*batch, r, e)])
            if not causal:
                return higher, heavier, remixed
            # No query of this block sees these keys or any later ones, so the compiler ends the loop here.
            goes_on = step * block[1] < (i // block[0] + 1) * block[0]
            return (
                func("next_top", i, value=pu.select(goes_on, higher[at], top[at])),
                func("next_mass", i, value=pu.select(goes_on, heavier[at], mass[at])),
                func("next_mixed", i, e, value=pu.select(goes_on, remixed[(*at, e)], mixed[(*at, e)])),
            )

        self._funcs: dict[str, pu.Func] = {}
        asked = func("queries", i, e, value=pu.select(e < depth, query[(*batch, i, e)], 0))
        # A finite start keeps a row that has seen no key yet from making NaN of -inf - -inf.
        initial = [pu.Func(name) for name in ("top", "mass", "mixed")]
        initial[0][(*batch, i)], initial[1][(*batch, i)] = float(np.finfo(np.float32).min), 0.0
        initial[2][(*batch, i, e)] = 0.0
        self._states = _, mass, mixed = pu.fold(step, initial, advance)
        self.out = pu.Func(name, (*leading, queries, width))
        share = pu.select(mass[(*batch, i)] == 0, 0.0 if zero_unseen else math.nan, 1 / mass[(*batch, i)])
        self.out[(*batch, i, e)] = pu.cast(dtype or query.dtype, mixed[(*batch, i, e)] * share)

    def schedule(self, target: pu.Target, subgroups: int = 4, buffers: int = 1) -> pu.Schedule:
        """Each subgroup keeps its rows of the scores and the result in registers. Keys and values are shared."""
        s, f, wide, top = pu.Schedule(), self._funcs, self._block[1], self._states[0]
        column, columns, inner, outer = pu.vars("column columns inner outer")
        lanes, on_matrix_units = VECTOR_BYTES // self._dtype.itemsize, self._dtype.bits == 16
        high, subgroups = self._fitted(target, subgroups, buffers)

        def share(stage: pu.StageSchedule, line: pu.Var) -> None:
            stage.store_in("shared").pad_storage(e, lanes).vectorize(e, lanes).gpu_threads(line, e)

        def multiply(name: str, across: pu.Var, along: pu.RVar, sizes: tuple[int, int]) -> None:
            stage = s[f[name]].update(0)
            stage.tile((i, across, along), (rows, columns, outer), (row, column, inner), (high, *sizes))
            stage.tensorize(row, column, inner, on_matrix_units, (subgroups, 1))

        s[self.out].split(i, rows, row, high).gpu_blocks(*self._batch, rows).gpu_matrix(row, e)
        s[f["queries"]].compute_at(self.out, rows).store_in("register").gpu_matrix(i, e)
        for state, column_var in zip(self._states, (None, None, e)):
            s[state].compute_at(self.out, rows).store_in("register").gpu_matrix(i, column_var)
        for name in ("keys", "values"):
            share(s[f[name]].compute_at(top, self._step).pipeline(buffers), j)
        multiply("scores", j, self._d, (wide, self._depth))
        s[f["logits"]].epilogue_of(f["scores"])
        s[f["weights"]].gpu_matrix(i, j)
        s[f["higher"]].update(0).gpu_matrix(i, self._r)
        s[f["heavier"]].update(0).gpu_matrix(i, self._r)
        multiply("remixed", e, self._r, (_round_up(self._width, 16), wide))
        for name in f.keys() & {"next_top", "next_mass", "next_mixed"}:
            s[f[name]].gpu_matrix(i, e if f[name].ndim > top.ndim else None)
        for name in [name for name in f if name not in ("queries", "keys", "values", "scores")]:
            s[f[name]].compute_at(top, self._step).store_in("register")
        return s

    def _fitted(self, target: pu.Target, subgroups: int, buffers: int) -> tuple[int, int]:
        """As many of a block's queries as a workgroup has room for, and the subgroups that they can keep busy."""
        (high, wide), size = self._block, self._dtype.itemsize
        unit = max([shape.rows for shape in target.matrix_shapes if shape.operand is self._dtype], default=0)
        room = target.max_shared_bytes - buffers * wide * (size * (self._depth + _round_up(self._width, 16)) + 32)

        def fits(high: int) -> bool:
            is_held = high * (self._depth // 2 + self._width + wide) <= subgroups * _REGISTERS_IN_SUBGROUP
            # Only f16 on matrix units goes straight from registers into the next product.
            passed = 0 if unit and self._dtype is pu.f16 else 2 * (high + 8) * (self._depth + wide + 16) * size
            return is_held and passed <= room

        while high > max(unit, 4) and not fits(high):
            high //= 2
        return high, min(subgroups, max(high // max(unit, 4), 1))


def _check_shapes(query: pu.Source, key: pu.Source, value: pu.Source, mask: pu.Source | None) -> None:
    require_rank(query, 2)
    for other in (key, value) if mask is None else (key, value, mask):
        require_rank(other, 2, query.ndim)
        own = -2 if other is mask else -3  # heads of keys and values may be shared
        for extent, wanted in zip(other.shape[:own][::-1], query.shape[:own][::-1]):
            if isinstance(extent, int) and isinstance(wanted, int) and extent != 1:
                require_equal(f"the leading axes of {other.name} and {query.name}", extent, wanted)
    require_equal(f"the last axes of {query.name} and {key.name}", query.shape[-1], key.shape[-1])
    require_equal(f"the lengths of {key.name} and {value.name}", key.shape[-2], value.shape[-2])
    for extent, wanted in zip(mask.shape[-2:], (query.shape[-2], key.shape[-2])) if mask is not None else ():
        require_equal("the mask's extent and the scores'", wanted if str(extent) == "1" else extent, wanted)


def _round_up(n: int, multiple: int) -> int:
    return max(-(-n // multiple), 1) * multiple


def _within(position: pu.Expr, extent: int | pu.Expr) -> pu.Expr:
    """Repeats an axis of one element, and keeps the overhang of the last block inside a longer one."""
    return pu.minimum(position, extent - 1)


def _padded(source: pu.Source, leading: list[int | pu.Expr], batch: tuple[pu.Var, ...], position: pu.Expr) -> pu.Expr:
    """The key or value that a query's head uses, with zeros after the last."""
    at: list[pu.Expr] = list(batch)
    if source.ndim > 2 and isinstance(heads := source.shape[-3], int) and isinstance(wanted := leading[-1], int):
        if wanted % max(heads, 1):
            raise pu.DefinitionError(
                f"{wanted} heads can't share the {heads} of {source.name}; give a multiple of that"
            )
        at[-1] //= max(wanted // max(heads, 1), 1)
    return pu.select((position < source.shape[-2]) & (e < source.shape[-1]), broadcast(source, at, position, e), 0)
