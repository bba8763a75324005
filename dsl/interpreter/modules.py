"""What `pu.interpret` makes of a Module: its entries, and its state in NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from pumice.runtime.errors import ArgumentError, UnknownNameError
from pumice.runtime.format.arguments import host_array, require_dtype

from ..frontend.module import Module
from ..frontend.sources import State
from .operations import Data


class HostState(Mapping[str, Data]):
    def __init__(self, owner: str, states: Sequence[State]) -> None:
        self._owner, self._states = owner, {state.name: state for state in states}
        self._arrays = {state.name: np.broadcast_to(state.init, state.shape).copy() for state in states}

    def __getitem__(self, name: str) -> Data:
        if not isinstance(name, str) or name not in self._arrays:
            raise UnknownNameError.among(self._arrays, name, f"'{self._owner}' has no state")
        return self._arrays[name]

    def __setitem__(self, name: str, value: object) -> None:
        array, subject = self[name], f"The new value of state '{name}'"
        source = host_array(value, subject)
        require_dtype(source.dtype, self._states[name].dtype, subject)
        if source.shape != array.shape:
            raise ArgumentError(f"{subject} has shape {source.shape}, but {array.shape} is needed. Reshape it.")
        array[...] = source

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def reset(self, names: Sequence[str]) -> None:
        for name, array in {name: self[name] for name in names or self}.items():
            array[...] = self._states[name].init


class InterpretedModule(Mapping[str, Callable[..., Any]]):
    """`call` interprets an entry, given its pipeline, the state and the arguments."""

    def __init__(self, module: Module, call: Callable[..., Any]) -> None:
        self.module, self._call = module, call
        self.state = HostState(module.name, module.states)

    def reset(self, *names: str) -> None:
        self.state.reset(names)

    def instance(self) -> InterpretedModule:
        return InterpretedModule(self.module, self._call)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, self.module[name], self.state)

    def __iter__(self) -> Iterator[str]:
        return iter(self.module)

    def __len__(self) -> int:
        return len(self.module)
