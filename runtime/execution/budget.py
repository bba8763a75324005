"""How much work goes into one submission.

A driver's watchdog resets a device that stays in one submission for too long: two seconds on Windows, and half a second
on Mali. So a run is cut into several. Work is counted in invocations, and one with long loops counts as several.

A discrete GPU gets a fixed budget for each compute unit. Integrated GPUs differ too widely in speed for that, so there
(with the quirk short_submissions) a program starts with a small budget. Its first long runs are timed, and the budget
is scaled until a submission takes about TARGET_SECONDS. The C runtime's constants are generated from these.
"""

from __future__ import annotations

from ..format.program import INVOCATION_OPERATIONS, SUBMISSION_WORK, WORK_OPERATIONS

MAX_DISPATCHES = 256
INVOCATIONS_PER_WORK = WORK_OPERATIONS // INVOCATION_OPERATIONS
MAX_INVOCATIONS_PER_UNIT = SUBMISSION_WORK * INVOCATIONS_PER_WORK
FIRST_INVOCATIONS = 1 << 18  # That is 2 billion operations, so a GPU needs only 5 billion a second to pass on Mali.
MIN_INVOCATIONS = 1 << 14
TARGET_SECONDS = 0.1
MAX_GROWTH = 4
MAX_MEASUREMENTS = 6


class SubmissionBudget:
    """The most invocations in one submission of one program."""

    def __init__(self, compute_units: int, is_measured: bool) -> None:
        self._compute_units = compute_units
        self._ceiling = MAX_INVOCATIONS_PER_UNIT * compute_units
        self.invocations = min(FIRST_INVOCATIONS, self._ceiling) if is_measured else self._ceiling
        self.measurements_left = MAX_MEASUREMENTS if is_measured else 0

    @property
    def max_workgroup_weight(self) -> int:
        """The most that one workgroup counts for, so that each piece of a grid still fills the device."""
        return self.invocations // (4 * self._compute_units)

    def is_worth_measuring(self, budgeted: int, fullest: int) -> bool:
        """Whether to time a run, given the budget that it was cut for and the invocations in its fullest submission."""
        return self.measurements_left > 0 and budgeted == self.invocations and 8 * fullest >= self.invocations

    def adjust(self, fullest: int, longest_seconds: float) -> bool:
        """Takes in a measured run, and returns whether the budget changed. If it didn't, measuring ends."""
        fitting = int(fullest * TARGET_SECONDS / max(longest_seconds, 1e-6))
        wanted = max(MIN_INVOCATIONS, min(fitting, MAX_GROWTH * self.invocations, self._ceiling))
        if self.invocations <= 2 * wanted < 4 * self.invocations:
            self.measurements_left = 0
            return False
        self.invocations = wanted
        self.measurements_left -= 1
        return True
