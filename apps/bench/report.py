"""Results as a table, a row at a time."""

from __future__ import annotations

from typing import Any

from .result import Result

_COLUMNS = {
    "device ms": 10, "call ms": 9, "torch ms": 9, "torch call": 10, "TFLOP/s": 8, "GB/s": 7, "of limit": 14, "regs": 4,
    "spill": 5, "kernels": 7, "build s": 7,
}  # fmt: skip


def heading(setting: dict[str, Any]) -> str:
    lines = [f"Pumice {setting['pumice']} on {setting['device']}; peer: {setting['peer'] or 'none'}"]
    if setting["validation"]:
        lines.append("PUMICE_VALIDATE is on, which slows every call.")
    return "\n".join([*lines, _line("benchmark", "size", list(_COLUMNS))])


def row(result: Result) -> str:
    if result.error:
        return f"{_line(result.name, result.size, [])} FAILED, {result.error}"
    times = (result.device_seconds, result.call_seconds, result.peer_device_seconds, result.peer_call_seconds)
    cells = [_figure(seconds, 1e3) for seconds in times]
    cells += [_figure(result.flops_per_second, 1e-12), _figure(result.bytes_per_second, 1e-9)]
    cells.append("" if result.share_of_limit is None else f"{result.share_of_limit:.0%} {result.limit}")
    cells += ["" if count is None else f"{count:.0f}" for count in (result.registers, result.spills, result.kernels)]
    cells.append(_figure(result.build_seconds, 1))
    note = f"  (the peer failed, {result.peer_error})" if result.peer_error else ""
    if result.extras:
        note += "\n    " + "; ".join(
            f"{name}: {value:{',.0f' if 999 < value < 1e6 else '.3g'}}" for name, value in result.extras.items()
        )
    return "\n    ".join([_line(result.name, result.size, cells).rstrip() + note, *result.notes])


def _figure(value: float | None, scale: float) -> str:
    if value is None:
        return ""
    return f"{value * scale:,.0f}" if value * scale >= 99.95 else f"{value * scale:#.3g}"


def _line(name: str, size: str, cells: list[str]) -> str:
    return " ".join([name.ljust(24), size.ljust(20), *map(str.rjust, cells, _COLUMNS.values())])
