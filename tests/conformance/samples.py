"""PyTorch's own samples for its operators, each with what PyTorch makes of it on the CPU."""

import copy
import warnings
from dataclasses import dataclass
from functools import cache

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

DTYPES = {"f32": torch.float32, "f16": torch.float16, "int64": torch.int64, "uint8": torch.uint8, "bool": torch.bool}


@cache
def entries():
    """`op_db` by name."""
    # The import forbids later changes to the backends' flags, which would break other tests. Leaving this undoes that.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {entry.full_name: entry for entry in op_db}


class _NoticeRandomness(TorchDispatchMode):
    drew = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in operator.tags else None
        result = operator(*args, **kwargs or {})
        self.drew |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


@dataclass
class Sample:
    """One call of an operator, as a function of its tensors alone."""

    entry: object
    number: int
    given: object
    expected: object = None
    is_random: bool = False

    def __post_init__(self):
        self._leaves, self._spec = pytree.tree_flatten(
            ((self.given.input, *self.given.args), self.given.kwargs), is_leaf=lambda each: type(each) is torch.Size
        )
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        return pytree.tree_leaves(self.entry.op(*args, **kwargs))

    def fresh(self):
        """Copies with the same strides, since an operator may write to them."""
        return [copy.deepcopy(each) if each.layout is torch.strided else each.clone() for each in self.tensors]

    def in_float64(self):
        """The results with next to no rounding, or None if PyTorch can't give them."""
        try:
            return self([each.double() if each.is_floating_point() else each for each in self.fresh()])
        except RuntimeError:
            return None

    def __str__(self):
        def short(leaf):
            return f"{str(leaf.dtype)[6:]}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf

        return f"#{self.number} {pytree.tree_unflatten([*map(short, self._leaves)], self._spec)}".replace("'", "")


def samples(name, dtype, limit=None):
    """An entry's samples, or `limit` of them, evenly spread, less those that PyTorch rejects or moves to a GPU."""
    entry = entries()[name]
    if DTYPES[dtype] not in entry.supported_dtypes("cpu"):
        return []
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        given = list(enumerate(entry.sample_inputs("cpu", DTYPES[dtype])))
        if limit and len(given) > limit:
            given = [given[(step * len(given) + step * step % len(given)) // limit] for step in range(limit)]
        return [sample for sample in (Sample(entry, *each) for each in given) if _evaluate(sample)]


def _evaluate(sample):
    try:
        with _NoticeRandomness() as watch:
            sample(sample.fresh())
        tensors = sample.fresh()
        sample.expected, sample.is_random = [*sample(tensors), *tensors], watch.drew
    except (RuntimeError, AssertionError):
        return False
    return all(each.is_cpu for each in sample.expected if isinstance(each, torch.Tensor))
