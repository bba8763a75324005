"""Options and arguments that several commands take."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

device_option = click.option(
    "--device", "-d", metavar="DEVICE", help="An index or part of a name from `pumice devices`. Default: the best one."
)


def assignments(words: Iterable[str]) -> dict[str, str]:
    """NAME=VALUE words as a dict."""
    found: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not name or not equals:
            raise click.UsageError(f"{word!r} is not of the form NAME=VALUE. Write it with no spaces around the =.")
        if name in found:
            raise click.UsageError(f"{name} is given twice. Remove one.")
        found[name] = value
    return found
