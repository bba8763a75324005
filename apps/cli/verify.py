"""pumice verify"""

from __future__ import annotations

from pathlib import Path

import click
import pumice as pu

from ._options import FILE, device_option


@click.command("verify")
@click.argument("bundle", type=FILE)
@device_option
def command(bundle: Path, device: str | None) -> None:
    """Replay a bundle's examples on a device.

    A bundle is a .pmx file with examples, from `pumice build --example`. This prints each output's error and each
    kernel's time. The exit status is 1 on a mismatch.

    \b
    Example:
      pumice build blur.pum --example img=in.npy --example gain=1 -o out
      pumice verify out/blur.pmx
    """
    from pumice.aot import verify

    with pu.Device(device) as opened:
        verification = verify(bundle, device=opened)
    click.echo(verification)
    if not verification.ok:
        raise click.ClickException(f"{opened.name} does not give the outputs that {bundle} expects.")
