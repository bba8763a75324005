"""Every error that Pumice raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable


class PumiceError(Exception):
    """Base of all Pumice errors. The message names the cause and a fix."""


class DefinitionError(PumiceError):
    """An algorithm is malformed."""


class ScheduleError(PumiceError):
    """A schedule is malformed, unsafe, or over the target's limits."""


class ArgumentError(PumiceError):
    """A call's arguments don't fit the program."""


class CheckError(ArgumentError):
    """The condition of a `pu.require` failed. The message is the one that it was given."""


class UnsupportedError(PumiceError):
    """The target, or Pumice itself, lacks something that was asked for."""


class DeviceError(PumiceError):
    """No device could be opened, or the driver failed."""


class FormatError(PumiceError):
    """A file or text is damaged, or isn't in the expected format."""


class UnknownNameError(ArgumentError, KeyError):
    """A module has no entry or state of some name. It is a KeyError too, as those are looked up like keys."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes.

    @classmethod
    def among(cls, names: Iterable[str], wanted: object, problem: str) -> UnknownNameError:
        return cls(f"{problem} {wanted!r:.60}. It has {', '.join(names) or 'none'}.")
