"""pumice devices"""

from __future__ import annotations

import json
import textwrap
from typing import Any

import click
import pumice as pu
from pumice.toolkit import FEATURES, target_to_json


@click.command("devices")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, which `pumice build --target FILE` reads.")
def command(as_json: bool) -> None:
    """List the Vulkan devices and what each can do.

    The best one is chosen, unless PUMICE_DEVICE holds another's index or part of its name.

    \b
    Example:
      pumice devices
      pumice devices --json > my-gpu.json
    """
    found = pu.devices()
    try:
        with pu.Device() as default:
            chosen: pu.DeviceInfo | None = default.info
    except pu.DeviceError as error:
        chosen = None
        click.echo(f"Warning: {error}", err=True)
    entries = [_entry(info, info == chosen) for info in found]
    click.echo(json.dumps(entries, indent=2) if as_json else "\n\n".join(map(_describe, entries)))


def _entry(info: pu.DeviceInfo, chosen: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"index": info.index, "name": info.name, "kind": info.kind, "chosen": chosen}
    entry |= {"vulkan_version": info.vulkan_version, "vendor_id": info.vendor_id, "driver_version": info.driver_version}
    try:
        with pu.Device(info) as device:
            return entry | {"quirks": sorted(device.quirks), "target": target_to_json(device.target)}
    except pu.DeviceError as error:
        return entry | {"error": str(error)}


def _describe(entry: dict[str, Any]) -> str:
    title = "{index}: {name} ({kind}, Vulkan {vulkan_version[0]}.{vulkan_version[1]})".format_map(entry)
    rows = {"can't open": entry["error"]} if "error" in entry else _abilities(entry["target"], entry["quirks"])
    lines = [
        textwrap.fill(text, 110, initial_indent=f"   {label:<14}", subsequent_indent=" " * 17)
        for label, text in rows.items()
    ]
    return "\n".join([f"{title}  <- chosen" if entry["chosen"] else title, *lines])


def _abilities(target: dict[str, Any], quirks: list[str]) -> dict[str, str]:
    matrices = ["{rows}x{columns}x{depth} {operand}->{accumulator}".format_map(s) for s in target["matrix_shapes"]]
    return {
        "workgroups": f"{target['max_invocations']} invocations, {target['max_shared_bytes'] >> 10} KiB shared",
        "subgroups": f"{target['subgroup_size']} lanes" if target["subgroup_size"] else "not used",
        "buffers": f"{target['max_storage_buffers']:,} a kernel, {target['max_buffer_bytes'] >> 20:,} MiB each",
        "matrix units": ", ".join(matrices) or "none",
        "has": ", ".join(name for name in FEATURES if name in target["features"]) or "no optional feature",
        "lacks": ", ".join(name for name in FEATURES if name not in target["features"]) or "nothing",
        "workarounds": ", ".join(quirks) or "none",
    }
