"""The report that `explain` returns."""

from __future__ import annotations

import html
import os
import textwrap

from pumice.runtime.execution.profile import Profile
from pumice.runtime.files import replacing

from .facts import Facts
from .page import page
from .units import byte_count
from .work import KernelWork


class Explanation:
    """It prints as each kernel's loop nest, and shows as the whole page in a notebook."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    @property
    def profile(self) -> Profile | None:
        """The measured times, if a call was timed."""
        return self._facts.profile

    @property
    def work(self) -> dict[str, KernelWork]:
        """The `operations`, `nbytes` and `matrix_operations` of each timed step, by its name in the profile."""
        return {launch.name: launch.work for launch in self._facts.launches if launch.work}

    def html(self) -> str:
        """One page that needs no other file and runs no script."""
        return page(self._facts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page."""
        with replacing(path) as file:
            file.write(self.html().encode(errors="replace"))

    def __str__(self) -> str:
        facts = self._facts
        paragraphs = [f"{facts.program.name}: {facts.summary}"]
        for launch in facts.launches:
            lines = [launch.speed, *[f"note: {note}" for note in launch.notes], launch.loops]
            body = textwrap.indent("\n".join(filter(None, lines)), "  ")
            paragraphs.append(f"kernel {launch.name}: {launch.shape}\n{body}".rstrip())
        if facts.arenas:
            paragraphs.append("temporaries: " + " + ".join(map(byte_count, facts.arenas)))
        return "\n\n".join(paragraphs)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style and the notebook's stay apart."""
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'
