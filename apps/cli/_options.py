"""Options and arguments that several commands take."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

device_option = click.option(
    "--device", "-d", metavar="DEVICE", help="An index or part of a name from `pumice devices`. Default: the best one."
)
entry_option = click.option("--entry", metavar="NAME", help="Which entry, if SOURCE is a module.")


def target_option(remark: str, multiple: bool = False) -> Callable[[F], F]:
    from pumice.toolkit import PROFILES

    choices = f"{', '.join(PROFILES)}, or a file from `pumice devices --json` or `pumice calibrate`"
    return click.option("--target", "-t", multiple=multiple, metavar="TARGET", help=f"{choices}. {remark}")


def targets_named(words: Iterable[str]) -> list[Any]:
    """The Targets that a repeated --target gives. Each word is a file, or names with commas between them."""
    from pumice.toolkit import find_target

    names = [name for word in words for name in ([word] if Path(word).is_file() else word.split(","))]
    return [find_target(name.strip()) for name in names]


def typed_path(text: str) -> Path:
    """Expands a leading ~, because not every shell does so after an equals sign."""
    return Path(os.path.expanduser(text))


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
