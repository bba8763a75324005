"""Runs one group of checks in this process, or for an empty name describes the device.

It prints a line of JSON before each check, so that the parent knows where a crash happened.
"""

from __future__ import annotations

import json
import sys

import numpy as np
import pumice as pu

from .checks import GROUPS, KernelCheck


def _say(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def _describe(device: pu.Device) -> None:
    info, target = device.info, device.target
    major, minor = info.vulkan_version
    _say(
        device=f"{info.name} ({info.kind}, Vulkan {major}.{minor}, vendor {info.vendor_id:#x}, "
        f"driver version {info.driver_version:#x})",
        features=sorted(target.features),
        quirks=sorted(device.quirks),
    )


def _run(check: KernelCheck, device: pu.Device) -> None:
    _say(check=check.name)
    result = pu.compile(check.output, schedule=check.schedule, device=device)(*check.arguments)
    expected = pu.interpret(check.output, *check.arguments)
    if expected.dtype.kind in "iu":
        is_right = result == expected
    else:
        is_right = np.isclose(result.astype(float), expected.astype(float), check.tolerance, check.tolerance, True)
    if not is_right.all():
        first = int(np.argmin(is_right))
        _say(
            failure=f"{np.count_nonzero(~is_right)} of {is_right.size} values are wrong, "
            f"such as {result.flat[first]} for {expected.flat[first]}"
        )
        sys.exit(1)


def main(group_name: str = "", device_name: str = "") -> None:
    try:
        with pu.Device(device_name or None) as device:
            if not group_name:
                return _describe(device)
            group = GROUPS[group_name]
            if group.feature is None or group.feature in device.target.features:
                for check in group.checks(device.target):
                    _run(check, device)
    except pu.PumiceError as error:
        _say(failure=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
