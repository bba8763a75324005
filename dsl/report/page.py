"""The report as one HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from importlib.resources import files

from pumice.runtime.errors import PumiceError
from pumice.runtime.spirv_tools import disassemble

from ..ir.listing import format_body
from ..lower.emit.kernel import emit_statements
from .charts import arena_map, roofline
from .facts import DispatchFacts, Facts
from .graph import stage_graph
from .markup import Content, Markup, tag
from .units import byte_count, scaled

# The listings of all kernels share this many lines, so that a model's page still opens.
_LISTING_LINES = 150_000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(facts: Facts) -> str:
    sections = {
        "Stages": _stages(facts),
        "Time": _time(facts),
        "Schedule": _schedule(facts),
        "Kernels": _kernels(facts),
        "Memory": _memory(facts),
    }
    present = {title: parts for title, content in sections.items() if (parts := list(content))}
    head = (
        Markup(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", f"{facts.program.name} · Pumice"),
        tag("style", Markup(files(__package__).joinpath("page.css").read_text("utf-8"))),
    )
    body = (
        tag("h1", facts.program.name),
        tag("p", facts.summary),
        tag("nav", [tag("a", title, href=f"#{title.lower()}") for title in present]),
        [tag("section", tag("h2", title), parts, id=title.lower()) for title, parts in present.items()],
    )
    return "<!DOCTYPE html>\n" + tag("html", tag("head", head), tag("body", body), lang="en") + "\n"


def _stages(facts: Facts) -> Iterator[Content]:
    if facts.pipeline:
        yield stage_graph(facts.pipeline, facts.launches)


def _time(facts: Facts) -> Iterator[Content]:
    if not facts.profile:
        return
    if facts.roofs and any(launch.work for launch in facts.launches):
        yield roofline(facts.launches, facts.roofs)
        bandwidth, peak = facts.roofs
        yield tag(
            "p",
            f"The roof was measured on {facts.profile.device}: a copy at {scaled(bandwidth, 'B/s')}, and f32 "
            f"multiply-adds at {scaled(peak, 'op/s')}. Larger dots take longer. Operations are counted from the "
            "definitions, recomputation included, and a math function is one. Each byte is counted once. Caches and "
            "matrix units can lift a kernel above the roof.",
            class_="faint",
        )
    total, rows = facts.profile.total or 1, list[list[Content]]()
    for launch in sorted(facts.launches, key=lambda launch: -(launch.seconds or 0)):
        if launch.seconds:
            link = tag("a", launch.name, href=f"#kernel-{launch.number}")
            rows.append([link, scaled(launch.seconds, "s"), f"{launch.seconds / total:.1%}", *launch.rates])
    copies = [step for step in facts.profile.steps if step.kernel is None]
    rows += [[step.name, scaled(step.seconds, "s"), f"{step.seconds / total:.1%}"] for step in copies]
    yield _table(("Step", "Time", "Share", "Arithmetic", "Memory"), rows)


def _schedule(facts: Facts) -> Iterator[Content]:
    if facts.schedule is not None:
        yield tag("pre", facts.schedule.to_text(facts.pipeline))


def _kernels(facts: Facts) -> Iterator[Content]:
    first_use: dict[bytes, DispatchFacts] = {}
    lines = _LISTING_LINES // max(len(facts.launches) + len(facts.program.kernels), 1)
    for launch in facts.launches:
        first, description = first_use.setdefault(launch.kernel.spirv, launch), launch.description
        parts: list[Content] = [tag("h3", launch.name), tag("p", "; ".join(filter(None, (launch.shape, launch.speed))))]
        parts += [tag("p", note, class_="note") for note in launch.notes]
        if launch.loops:
            parts.append(tag("pre", launch.loops))
        if first is not launch:
            parts.append(tag("p", "The same code as ", tag("a", first.name, href=f"#kernel-{first.number}")))
        else:
            if description:
                parts.append(
                    _listing("Statements, before unrolling", format_body(emit_statements(description).body), lines)
                )
            title = f"SPIR-V, {byte_count(len(launch.kernel.spirv))}"
            parts.append(_listing(title, _disassembly(launch.kernel.spirv), lines))
        yield tag("article", parts, id=f"kernel-{launch.number}")


def _memory(facts: Facts) -> Iterator[Content]:
    for number, nbytes in enumerate(facts.arenas):
        yield tag("p", f"Arena {number} holds temporaries: {byte_count(nbytes)}")
        inside = [each for each in facts.allocations if each.arena == number]
        if isinstance(nbytes, int) and nbytes > 0 and len(inside) > 1:
            yield arena_map(inside, nbytes)
    rows = [
        (
            each.name,
            each.kind,
            byte_count(each.nbytes),
            "" if each.arena is None else f"arena {each.arena} at {byte_count(each.offset)}",
            f"{each.waves[0]} to {each.waves[-1]}" if each.waves else "unused",
        )
        for each in facts.allocations
    ]
    yield _table(("Buffer", "Kind", "Size", "Place", "Waves"), rows)
    yield tag("p", "A wave is the steps between two barriers.", class_="faint")


def _disassembly(spirv: bytes) -> str:
    try:
        return disassemble(spirv)
    except PumiceError as error:
        return str(error)


def _listing(title: str, text: str, most_lines: int) -> Markup:
    lines = text.splitlines()
    if len(lines) > most_lines:
        lines[most_lines:] = [f"… and {len(lines) - most_lines:,} more lines"]
    return tag("details", tag("summary", title), tag("pre", "\n".join(lines)))


def _table(headings: Iterable[str], rows: Iterable[Iterable[Content]]) -> Markup:
    body = [tag("tr", [tag("td", cell) for cell in row]) for row in rows]
    return tag("div", tag("table", tag("tr", [tag("th", heading) for heading in headings]), body), class_="scrolls")
