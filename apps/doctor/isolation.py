"""Runs each group of checks in a process of its own, so that a driver's crash or hang is reported and not fatal."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class GroupResult:
    facts: dict[str, Any]  # These are all that the process said, a later value replacing an earlier one.
    failure: str | None


def run_isolated(group: str | None, device: str | None, switch: str | None = None) -> GroupResult:
    """Runs a group, with `switch` added to the user's own quirks. Without a group it describes the device."""
    environment = dict(os.environ)
    if switch:
        environment["PUMICE_QUIRKS"] = with_switch(switch)
    command = [sys.executable, "-P", "-m", __package__, group or "", device or ""]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=TIMEOUT_SECONDS, check=False)
        printed, ending = done.stdout, _describe_exit(done.returncode, done.stderr)
    except subprocess.TimeoutExpired as expired:
        printed, ending = expired.stdout or b"", f"it did not finish in {TIMEOUT_SECONDS} s"
    facts: dict[str, Any] = {}
    for line in printed.splitlines():
        if line.startswith(b'{"'):  # A driver may print lines of its own.
            facts |= json.loads(line)
    failure = facts.get("failure", ending)
    return GroupResult(facts, f"{facts['check']}: {failure}" if failure and "check" in facts else failure)


def with_switch(*switches: str) -> str:
    """Returns the value of PUMICE_QUIRKS that adds these to the user's own."""
    return ",".join(filter(None, [os.environ.get("PUMICE_QUIRKS"), *switches]))


def _describe_exit(status: int, stderr: bytes) -> str | None:
    if status == 0:
        return None
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status:#x}"
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"the process {how}: {last_line}" if last_line else f"the process {how}"
