"""Whether a result agrees with PyTorch's."""

import torch

# Relative and absolute. Integers and bools must be equal.
TOLERANCES = {
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
    torch.float32: (2e-5, 5e-5),
    torch.float64: (2e-5, 5e-5),  # such results come from f32 samples
}
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNINITIALISED |= {"resize_", "resize_as_"}
# These return positions and, unless asked to be stable, don't say which of equal elements they choose.
CHOOSE_AMONG_TIES = {"sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"}


def disagreement(sample, found):
    """How `found`, the results and then the arguments after the call, differs from PyTorch's. None if it doesn't."""
    name, expected = sample.entry.full_name, sample.expected
    if len(found) != len(expected):
        return f"{len(found)} results, not {len(expected)}"
    for ours, theirs in zip(found, expected):
        if _kind(ours) != _kind(theirs):
            return f"{_kind(ours)}, not {_kind(theirs)}"
    if name in UNINITIALISED or sample.is_random:
        return None
    if name in CHOOSE_AMONG_TIES and len(found) == 2 + (name != "argsort") and not sample.given.kwargs.get("stable"):
        found, expected = ([*each[:-2], *_without_ties(sample, *each[-2:])] for each in (found, expected))
    for position, (ours, theirs) in enumerate(zip(found, expected)):
        if ours is None:
            continue
        ours, theirs = (torch.as_tensor(each).to_dense() for each in (ours, theirs))
        if ours.is_complex():
            ours, theirs = (torch.view_as_real(each.resolve_conj()) for each in (ours, theirs))
        right = _close(ours, theirs)
        if not right.all() and ours.is_floating_point():
            right |= _as_accurate(sample, position, ours, theirs)
        if not right.all():
            wrong = ~right
            return (
                f"result {position} differs in {int(wrong.sum())} of {wrong.numel()}: "
                f"{ours[wrong][:3].tolist()}, not {theirs[wrong][:3].tolist()}"
            )
    return None


def _kind(result):
    return (result.dtype, tuple(result.shape)) if isinstance(result, torch.Tensor) else type(result)


def _close(ours, theirs, slack=0.0):
    if not ours.is_floating_point():
        return ours == theirs
    relative, absolute = TOLERANCES[ours.dtype]
    return torch.isclose(ours.double(), theirs.double(), relative, absolute + slack, equal_nan=True)


def _as_accurate(sample, position, ours, theirs):
    """Where PyTorch's own rounding shows, the result in f64 decides: ours may be twice as far from it as theirs."""
    results = sample.in_float64()
    if results is None or position >= len(results) or _kind(results[position])[1] != ours.shape:
        return False
    exact = results[position]
    return _close(ours, exact, 2 * float((theirs.double() - exact).abs().nan_to_num(0, 0).max()))


def _without_ties(sample, positions, x):
    """What the positions point at, and whether any position is repeated."""
    if not x.ndim:
        return (positions,)
    args, skipped = sample.given.args, int(sample.entry.name in ("topk", "kthvalue"))
    dim = sample.given.kwargs.get("dim", args[skipped] if len(args) > skipped else -1)
    if positions.ndim < x.ndim:
        positions = positions.unsqueeze(dim)
    chosen = x.gather(dim, positions.clamp(0, max(x.shape[dim] - 1, 0)))
    return chosen, positions.sort(dim).values.diff(dim=dim) == 0
