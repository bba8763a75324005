"""pumice driver"""

from __future__ import annotations

import sys

import click
from pumice.toolkit import install_driver


@click.group("driver")
def command() -> None:
    """Set up Vulkan on a machine without a GPU.

    \b
    Example:
      pumice driver install
    """


@command.command()
def install() -> None:
    """Install a software driver and the SPIR-V tools, without root.

    It puts lavapipe, the Vulkan loader and headers, the validation layers and spirv-tools in a folder of your own
    (XDG_DATA_HOME moves it), where Pumice then finds them. A real GPU is still chosen first.

    \b
    Example:
      pumice driver install
    """
    click.echo(f"The software driver and the SPIR-V tools are in {install_driver(progress=sys.stderr.isatty())}")
