"""Rounding for tile sizes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def floor_power(value: float) -> int:
    """The largest power of two that is at most `value`, or 1 if there is none."""
    return 1 << max(int(value), 1).bit_length() - 1


def ceil_power(value: float) -> int:
    """The smallest power of two that is at least `value`. A fraction is first rounded to a near whole number."""
    return floor_power(2 * value - 1)
