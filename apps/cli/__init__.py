"""The `pumice` command. Each module here without a leading underscore holds one `command`, imported when it is used."""

from __future__ import annotations

import difflib
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import click
import pumice as pu


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in iter_modules(__path__) if not module.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        names = self.list_commands(ctx)
        if cmd_name in names:
            command: click.Command = import_module(f".{cmd_name}", __name__).command
            return command
        if not ctx.resilient_parsing and (close := difflib.get_close_matches(cmd_name, names, n=1)):
            ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]!r}?")
        return None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Click ends the command quietly.
            raise
        except pu.PumiceError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
            raise click.ClickException(message) from error
        except MemoryError as error:
            raise click.ClickException("Out of host memory. Use smaller inputs.") from error


@click.group(
    "pumice", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(pu.__version__, message="pumice %(version)s")
def main() -> None:
    """Compile data-parallel pipelines to SPIR-V, and run them on any Vulkan device.

    \b
    Example:
      pumice demo
      pumice run blur.pum img=photo.png gain=1 -o blurred.png
    """
