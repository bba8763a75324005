"""Corrects the places where PyTorch's functionalisation gives a write another effect than eager mode does.

Functionalisation replaces a write to a view with a new value for the view, and then works out the new value of the
view's base by an inverse of the view. The inverses of `expand` and `unfold` come from autograd, and are not exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import pumice as pu
import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
EXPANSIONS = aten.expand.default, aten.expand_as.default, aten.broadcast_to.default


class ExactWrites(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Changes two things in what is traced under it.

    `t.op_()` becomes `t.copy_(t.clone().op_())`. A write never changes a tensor's strides, but tracing gives `t` those
    of the pure operator's result. After `t.tril_()` a transposed `t` would be contiguous, and a later `reshape` would
    copy where eager's makes a view. The pure form of `copy_` does keep the strides.

    An `expand` that changes no size becomes an `alias`. A write through it would be traced as `base + (new - base)`,
    which rounds, and keeps a NaN that was overwritten.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in EXPANSIONS:
            expanded = func(*args, **kwargs)
            return aten.alias.default(args[0]) if _have_one_shape(expanded, args[0]) else expanded
        name = written_argument(func)
        written = None if name is None else kwargs[name] if name in kwargs else args[0]
        if not isinstance(written, FunctionalTensor):
            return func(*args, **kwargs)
        scratch = written.clone()
        result = func(*args, **kwargs | {name: scratch}) if name in kwargs else func(scratch, *args[1:], **kwargs)
        return written.copy_(result) if _have_one_shape(result, written) else func(*args, **kwargs)


def _have_one_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.ndim == b.ndim and statically_known_true(sym_eq(tuple(a.shape), tuple(b.shape)))


@cache
def written_argument(operator: Any) -> str | None:
    """The name of the one tensor that an ATen operator overwrites and returns, as `add_` and `add(out=)` do."""
    if (
        operator.namespace != "aten"
        or operator is torch.ops.aten.copy_.default
        or torch.Tag.inplace_view in operator.tags
    ):
        return None
    schema = operator._schema
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if len(written) != 1 or len(schema.returns) != 1 or not schema.returns[0].alias_info:
        return None
    name: str = written[0].name
    return name if written[0].kwarg_only or name == schema.arguments[0].name else None


def joined_windows(windows: torch.Tensor, shape: Sequence[Any], dim: int, size: Any, step: Any) -> torch.Tensor:
    """The inverse of `unfold`, in place of `unfold_backward`, which adds where windows overlap and zeros any gaps."""
    if not shape:
        return windows.reshape(())
    axis = dim % len(shape)
    if windows.shape[axis] * size != shape[axis] or (step != size and windows.shape[axis] != 1):
        raise pu.UnsupportedError(
            "The model writes to the result of `unfold`, whose windows overlap or leave elements out, and PyTorch "
            "traces such a write wrongly. Write to a clone of the windows, or to a slice of the original tensor."
        )
    return windows.movedim(-1, axis + 1).reshape(shape)
