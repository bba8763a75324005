"""Generators: functions from typed options to a pipeline and its schedule, which `pumice build` can call."""

from __future__ import annotations

import enum
import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, ParamSpec

from pumice.runtime.dtypes import ARRAY_DTYPES, DType
from pumice.runtime.errors import ArgumentError, DefinitionError
from pumice.runtime.target import Target, as_targets

from ..frontend.func import Func
from ..frontend.module import Module
from ..frontend.pipeline import Pipeline
from ..frontend.schedule import Schedule
from .variants import combine_variants

P = ParamSpec("P")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class OptionType:
    description: str
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any]  # It may raise ValueError or KeyError.


def _is_number(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _choice(choices: Mapping[str, Any]) -> OptionType:
    def accepts(value: object) -> bool:
        return any(type(value) is type(choice) and value == choice for choice in choices.values())

    return OptionType(f"one of {', '.join(choices)}", accepts, choices.__getitem__)


_PLAIN_TYPES: dict[Any, OptionType] = {
    int: OptionType("an integer", functools.partial(_is_number, numbers.Integral), int),
    float: OptionType("a number", functools.partial(_is_number, numbers.Real), float),
    bool: OptionType("true or false", lambda value: isinstance(value, bool), lambda text: _TRUTH[text.lower()]),
    str: OptionType("text", lambda value: isinstance(value, str), str),
    DType: _choice(ARRAY_DTYPES),
    types.NoneType: OptionType("none", lambda value: value is None, lambda text: {"none": None}[text.lower()]),
}


def _union(members: list[OptionType]) -> OptionType:
    def parse(text: str) -> Any:
        # Any word parses as a str, so a union tries that type last.
        *earlier, last = sorted(members, key=lambda member: member is _PLAIN_TYPES[str])
        for member in earlier:
            try:
                return member.parse(text)
            except (ValueError, KeyError):
                continue
        return last.parse(text)

    description = " or ".join(member.description for member in members)
    return OptionType(description, lambda value: any(member.accepts(value) for member in members), parse)


def _tuple(members: list[OptionType], repeats: bool) -> OptionType:
    def paired(items: Any) -> list[tuple[OptionType, Any]]:
        return list(zip(members * len(items) if repeats else members, items, strict=True))

    def accepts(value: Any) -> bool:
        fits = isinstance(value, tuple | list) and (repeats or len(value) == len(members))
        return fits and all(member.accepts(item) for member, item in paired(value))

    def parse(text: str) -> tuple[Any, ...]:
        return tuple(member.parse(item) for member, item in paired(text.strip("()[]").replace(",", " ").split()))

    parts = [member.description for member in members]
    if repeats:
        parts.append("...")
    return OptionType(f"a tuple ({', '.join(parts)})", accepts, parse)


def _option_type(annotation: Any) -> OptionType:
    """Raises KeyError for a type that can't be given on a command line."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return _choice({str(choice): choice for choice in arguments})
    if origin in (typing.Union, types.UnionType):
        return _union(list(map(_option_type, arguments)))
    if origin is tuple:
        return _tuple([_option_type(each) for each in arguments if each is not ...], ... in arguments)
    if isinstance(annotation, enum.EnumType):
        return _choice(annotation.__members__)
    return _PLAIN_TYPES[annotation]


def _type_of(default: Any) -> Any:
    return types.GenericAlias(tuple, tuple(map(_type_of, default))) if isinstance(default, tuple) else type(default)


class Generator(Generic[P]):
    """A function marked with `@pu.generator`. Calling it returns a Pipeline and its Schedule, which may be None.

    It may instead give a Module, and a dict of its entries' schedules.
    """

    def __init__(self, function: Callable[P, Any]) -> None:
        if not inspect.isfunction(function):
            raise DefinitionError(f"@pu.generator got {function!r:.60}. Put it above a function, without brackets.")
        functools.update_wrapper(self, function)
        self.name, self._function, self._signature = function.__name__, function, inspect.signature(function)
        self.options: dict[str, OptionType] = {}
        for name, parameter in self._signature.parameters.items():
            try:
                if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    raise KeyError(name)
                if name != "target":
                    self.options[name] = _option_type(self._annotation(parameter))
            except (KeyError, NameError, AttributeError, SyntaxError, TypeError):
                raise DefinitionError(
                    f"The option {name} of the generator {self.name} needs a type that a command line can give: "
                    "int, float, bool, str, pu.DType, a Literal or an Enum, or a tuple or union of these."
                ) from None

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return _type_of(parameter.default)
        holder = types.SimpleNamespace(__annotations__={"type": parameter.annotation})
        return typing.get_type_hints(holder, inspect.unwrap(self._function).__globals__)["type"]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        try:
            bound = self._signature.bind_partial(*args, **kwargs)
            if (target := self._signature.parameters.get("target")) and target.default is target.empty:
                bound.arguments.setdefault("target", Target.portable())
            self._signature.bind(**bound.arguments)
        except TypeError as problem:
            raise ArgumentError(f"The generator {self.name}: {problem}. {self._usage()}") from None
        for name, value in bound.arguments.items():
            if name in self.options and not self.options[name].accepts(value):
                raise self._wrong(name, value)
        result = typing.cast(Any, self._function)(**bound.arguments)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Schedule | dict | None)
        outputs, schedule = result if is_pair else (result, None)
        if isinstance(outputs, Module):
            return outputs, outputs.checked_schedules(schedule)
        if not isinstance(outputs, Pipeline | Func | list | tuple) or isinstance(schedule, dict):
            raise DefinitionError(f"The generator {self.name} must return (pipeline, schedule), not {result!r:.60}.")
        return outputs if isinstance(outputs, Pipeline) else Pipeline(self.name, None, outputs), schedule

    def build(self, *, target: Target | str | Sequence[Target | str] | None = None, **options: Any) -> Any:
        """Builds the Program or ModuleProgram for these options, and for one target or a list. The default is portable.

        A parameter named `target` receives the target, so then the function is called once for each.
        """
        from ..compiler import build

        programs, targets = [], as_targets(target)
        for group in [[each] for each in targets] if self.takes_target else [targets]:
            pipeline, schedule = self.generate(group[0], options)
            programs.append(build(pipeline, schedule=schedule, target=group))
        return programs[0] if len(programs) == 1 else combine_variants(programs)

    @property
    def takes_target(self) -> bool:
        """Whether the function has a parameter named `target`."""
        return "target" in self._signature.parameters

    def generate(self, target: Target, options: Mapping[str, Any]) -> tuple[Any, Any]:
        given = {"target": target} if self.takes_target else {}
        return typing.cast(Generator[...], self)(**options, **given)

    def parse_options(self, words: Mapping[str, str]) -> dict[str, Any]:
        """Converts options from the text of a command line to their types."""
        options = {}
        for name, text in words.items():
            if name not in self.options:
                raise ArgumentError(f"The generator {self.name} has no option {name!r}. {self._usage()}")
            try:
                options[name] = self.options[name].parse(text)
            except (ValueError, KeyError):
                raise self._wrong(name, text) from None
        return options

    def _wrong(self, name: str, value: object) -> ArgumentError:
        wanted = self.options[name].description
        return ArgumentError(f"The option {name} of the generator {self.name} is {value!r:.60}, but must be {wanted}.")

    def _usage(self) -> str:
        options = [f"{name} ({option.description})" for name, option in self.options.items()]
        return f"Its options are: {'; '.join(options) or 'none'}."


def generator(function: Callable[P, Any]) -> Generator[P]:
    """Marks a function from options to `(Pipeline, Schedule)`. An option's type is its annotation or its default's."""
    return Generator(function)
