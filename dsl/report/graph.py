"""The stage graph: a row for each stored stage, a box around each kernel's, and a line from producer to consumer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..frontend.pipeline import Pipeline
from ..frontend.sources import Constant, Input, State
from .facts import DispatchFacts
from .kernels import inlined_into, storage_of, stored_from
from .markup import Markup, shortened, svg, tag
from .units import scaled

_ROW, _GAP, _LANE, _WIDTH, _BAR = 22, 10, 9, 760, 150
_MOST_LANES = 24


class _Edge(NamedTuple):
    start: float
    end: float
    label: str


def stage_graph(pipeline: Pipeline, launches: list[DispatchFacts]) -> Markup:
    stored = {
        function.source for launch in launches if launch.description for function in stored_from(launch.description)
    }
    slowest = max((launch.seconds or 0 for launch in launches), default=0)
    shapes, edges, rows, y = [], [], dict[str, float](), float(_ROW / 2)
    for given in (*pipeline.inputs, *pipeline.states):
        if isinstance(given, Input):
            shapes.append(_row(y, given.name, "state" if isinstance(given, State) else "input", ""))
            rows[given.name], y = y, y + _ROW
    for launch in launches:
        if (description := launch.description) is None:
            continue
        y += _GAP
        shapes.append(_box(launch, y, len(stored_from(description)), slowest))
        for function, sources in stored_from(description).items():
            y += _ROW
            parts = {
                "inlines": inlined_into(function, stored, pipeline),
                "reads": [each.name for each in sources if isinstance(each.source, Constant)],
            }
            detail = "; ".join(f"{verb} {', '.join(names)}" for verb, names in parts.items() if names)
            shapes.append(_row(y, function.name, storage_of(description, function), detail))
            names = dict.fromkeys(
                [*[each.name for each in sources], function.name]
            )  # an update continues its own stage
            edges += [_Edge(rows[name], y, f"{name} → {function.name}") for name in names if name in rows]
            rows[function.name] = y
        y += _ROW + 4
    lanes = dict(_lanes(edges))
    gutter = 24 + _LANE * max(lanes.values(), default=0)
    lines = [_line(edge, lanes[edge.start]) for edge in edges]
    return svg(gutter + _WIDTH + 2, y, "Stage graph", tag("g", shapes, lines, transform=f"translate({gutter})"))


def _lanes(edges: list[_Edge]) -> Iterator[tuple[float, int]]:
    """Gives each producer a vertical lane for its lines. The shortest lines get the innermost lanes."""
    ends = {edge.start: edge.end for edge in edges}
    taken: list[list[tuple[float, float]]] = [[] for _ in range(_MOST_LANES)]
    for start, end in sorted(ends.items(), key=lambda span: span[1] - span[0]):
        free = (n for n, spans in enumerate(taken) if all(end <= a or b <= start for a, b in spans))
        lane = next(free, _MOST_LANES - 1)
        taken[lane].append((start, end))
        yield start, lane


def _line(edge: _Edge, lane: int) -> Markup:
    x, top, bottom = -12 - _LANE * lane, edge.start + 2, edge.end - 2
    path = f"M10 {top:g} H{x + 6} q-6 0 -6 6 V{bottom - 6:g} q0 6 6 6 H8 l-5 -3 v6 l5 -3"
    return tag("path", tag("title", edge.label), d=path, class_="edge")


def _box(launch: DispatchFacts, y: float, stages: int, slowest: float) -> Markup:
    title = tag("text", shortened(f"kernel {launch.name}", 64), x=12, y=y + 5, class_="title")
    parts = [
        tag("rect", x=0, y=y - _ROW / 2, width=_WIDTH, height=(stages + 1) * _ROW + 4, rx=6, class_="kernel"),
        tag("a", title, href=f"#kernel-{launch.number}"),
    ]
    if launch.seconds and slowest:
        width = max(_BAR * launch.seconds / slowest, 1)
        parts.append(tag("rect", x=_WIDTH - 10 - width, y=y - 4, width=width, height=10, class_="bar"))
        parts.append(tag("text", scaled(launch.seconds, "s"), x=_WIDTH - 16 - width, y=y + 5, text_anchor="end"))
    return tag("g", parts)


def _row(y: float, name: str, storage: str, detail: str) -> Markup:
    return tag(
        "g",
        tag("title", f"{name}: {storage}\n{detail}"),
        tag("circle", cx=15, cy=y, r=5, class_=storage.split()[0]),
        tag("text", shortened(name, 27), x=28, y=y + 4, class_="name"),
        tag("text", storage, x=250, y=y + 4, class_="faint"),
        tag("text", shortened(detail, 58), x=362, y=y + 4, class_="faint"),
    )
