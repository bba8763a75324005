"""A module loaded on a device: entries that share weights and state."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

from ..errors import ArgumentError, UnknownNameError
from ..format.program import ModuleProgram, Program, read
from .device import DeviceLike, get_device
from .executable import Executable
from .loaded import LoadedProgram, load_first_that_fits
from .state import DeviceState


class LoadedModule(Mapping[str, Executable]):
    """A ModuleProgram loaded on a device. Index it by name for an entry to call.

    `state` has its States by name, and `program` is the variant that was loaded.
    """

    def __init__(self, program: ModuleProgram, device: DeviceLike = None) -> None:
        if isinstance(program, Program):
            raise ArgumentError(f"'{program.name}' is one pipeline. Load it with pu.Executable.")
        if not isinstance(program, ModuleProgram):
            raise ArgumentError(f"LoadedModule takes a ModuleProgram, not {program!r:.60}. Make one with pu.build.")
        self.device = get_device(device)
        variants = [list(each.entries.values()) for each in program.variants]
        loaded = load_first_that_fits(program.name, variants, self.device)
        self.program = next(each for each, entries in zip(program.variants, variants) if loaded[0].program in entries)
        self.state = DeviceState(program.name, program.states, self.device)
        self._entries = {each.program.name: self._entry(each) for each in loaded}

    def reset(self, *names: str) -> None:
        """Gives the states of these names, or else all of them, their initial values."""
        self.state._reset(names)

    def instance(self) -> Self:
        """Another module with the same kernels and weights, and a state of its own that starts from the beginning."""
        other = copy.copy(self)
        other.state = DeviceState(self.program.name, self.program.states, self.device)
        other._entries = {name: entry._with_state(other.state) for name, entry in self._entries.items()}
        return other

    def __getitem__(self, name: str) -> Executable:
        if not isinstance(name, str) or name not in self._entries:
            raise UnknownNameError.among(self._entries, name, f"'{self.program.name}' has no entry")
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(
            f"'{self.program.name}' is a module, with the entries {', '.join(self)}. "
            f'Call one by name, as in module["{next(iter(self))}"](...).'
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} '{self.program.name}' ({', '.join(self)}) on {self.device.name}>"

    def _entry(self, loaded: LoadedProgram) -> Executable:
        return Executable._of(loaded, self.device, self.state)


def load(path: str | os.PathLike[str], *, device: DeviceLike = None) -> Executable | LoadedModule:
    """Loads the pipeline or module in a .pmx file. Its kernels are code, so load only files that you trust."""
    return on_device(read(path, examples=False).program, device)


def on_device(program: Program | ModuleProgram, device: DeviceLike) -> Executable | LoadedModule:
    return LoadedModule(program, device) if isinstance(program, ModuleProgram) else Executable(program, device)
