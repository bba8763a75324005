"""The roofline, and the map of an arena."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .facts import DispatchFacts
from .markup import Markup, shortened, svg, tag
from .memory import BufferFacts
from .roofs import Roofs
from .units import byte_count, scaled

_LEFT, _RIGHT, _TOP, _BOTTOM = 90, 770, 16, 330
_LABELLED = 10


def roofline(launches: Sequence[DispatchFacts], roofs: Roofs) -> Markup:
    """Plots each kernel's rate against its arithmetic intensity. A kernel with no arithmetic is left out."""
    points = [
        (launch, launch.work.operations / launch.work.nbytes, launch.work.operations / launch.seconds, launch.seconds)
        for launch in launches
        if launch.seconds and launch.work and launch.work.operations > 0 and launch.work.nbytes > 0
    ]
    points.sort(key=lambda point: -point[3])
    bandwidth, peak = roofs
    ridge = peak / bandwidth
    across, x = _log_axis([ridge / 10, ridge * 10, *[point[1] for point in points]], _LEFT, _RIGHT)
    up, y = _log_axis([peak * 1.5, across[0] * bandwidth, *[point[2] for point in points]], _BOTTOM, _TOP)
    roof = f"M{_LEFT} {y(across[0] * bandwidth):.1f} L{x(ridge):.1f} {y(peak):.1f} H{_RIGHT}"
    parts = [
        *[tag("path", d=f"M{x(tick):.1f} {_TOP} V{_BOTTOM}", class_="grid") for tick in across],
        *[tag("path", d=f"M{_LEFT} {y(tick):.1f} H{_RIGHT}", class_="grid") for tick in up],
        *[tag("text", f"{tick:g}", x=x(tick), y=_BOTTOM + 18, text_anchor="middle") for tick in across],
        *[tag("text", scaled(tick, "op/s"), x=_LEFT - 8, y=y(tick) + 4, text_anchor="end") for tick in up],
        tag(
            "text", "operations per byte of device memory", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 38, text_anchor="middle"
        ),
        tag("path", d=roof, class_="roof"),
    ]
    centres, total = [(x(point[1]), y(point[2])) for point in points], sum(point[3] for point in points)
    for rank, ((launch, _, _, seconds), (cx, cy)) in enumerate(zip(points, centres)):
        radius, name = 3 + 10 * math.sqrt(seconds / total), shortened(launch.name, 18)
        dot = tag("circle", tag("title", f"{launch.name}: {launch.speed}"), cx=cx, cy=cy, r=radius, class_="point")
        parts.append(tag("a", dot, href=f"#kernel-{launch.number}"))
        covers_another = any(0 < a - cx < 8 * len(name) + 24 and abs(b - cy) < 14 for a, b in centres)
        if rank < _LABELLED and not covers_another and (cx, cy) not in centres[:rank]:
            parts.append(tag("text", name, x=cx + radius + 4, y=cy + 4, class_="name"))
    return svg(_RIGHT + 60, _BOTTOM + 46, "Roofline", parts)


def _log_axis(values: list[float], start: float, end: float) -> tuple[list[float], Callable[[float], float]]:
    """The powers of ten that enclose the values, and the position of a value."""
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    ticks = [10.0**power for power in range(low, high + 1)]
    return ticks, lambda value: start + (end - start) * (math.log10(value) - low) / (high - low)


def arena_map(allocations: Sequence[BufferFacts], nbytes: int) -> Markup:
    """Draws each temporary as a rectangle, with time running to the right and addresses downwards."""
    waves, height = max((each.waves.stop for each in allocations), default=1), 200
    step, parts = (_RIGHT - _LEFT) / max(waves, 1), []
    for each in allocations:
        if isinstance(each.offset, int) and isinstance(each.nbytes, int) and each.nbytes > 0:
            left, top = _LEFT + each.waves.start * step, _TOP + height * each.offset / nbytes
            wide, tall = len(each.waves) * step, max(height * each.nbytes / nbytes, 1)
            title = tag("title", f"{each.name}: {byte_count(each.nbytes)}")
            parts.append(tag("rect", title, x=left, y=top, width=wide, height=tall, class_="block"))
            if tall >= 15 and wide >= 40:
                parts.append(tag("text", shortened(each.name, int(wide / 8)), x=left + 4, y=top + 12, class_="name"))
    return svg(
        _RIGHT + 10,
        _TOP + height + 26,
        "Arena",
        tag("rect", x=_LEFT, y=_TOP, width=_RIGHT - _LEFT, height=height, class_="kernel"),
        tag("text", "0", x=_LEFT - 8, y=_TOP + 8, text_anchor="end"),
        tag("text", byte_count(nbytes), x=_LEFT - 8, y=_TOP + height, text_anchor="end"),
        tag("text", "waves of steps →", x=(_LEFT + _RIGHT) / 2, y=_TOP + height + 18, text_anchor="middle"),
        parts,
    )
