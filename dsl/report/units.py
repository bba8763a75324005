"""Quantities as short text."""

from __future__ import annotations


def scaled(number: float, unit: str) -> str:
    """Three digits and an SI prefix: 1.23 GB/s."""
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1), ("m", 1e-3), ("µ", 1e-6)):
        if float(f"{number:.3g}") >= scale or prefix == "µ":
            break
    return f"{float(f'{number / scale:.3g}'):g} {prefix if number else ''}{unit}"


def byte_count(nbytes: int | str) -> str:
    """Bytes with a binary prefix. A string is a formula of sizes, and is left as it is."""
    if isinstance(nbytes, str):
        return f"{nbytes} B"
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
