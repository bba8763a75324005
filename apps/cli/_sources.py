"""What a command's SOURCE may be: FILE.pum[:NAME], FILE.py:NAME, MODEL.pt2, MODEL.onnx, MODEL.gguf or FILE.pmx."""

from __future__ import annotations

import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click
import pumice as pu
from pumice.aot import Example

from .. import onnx
from . import _onnx

_SUFFIXES = (".pum", ".py", ".pt2", ".onnx", ".gguf", ".pmx")
_MODEL_OPTIONS = {
    ".pt2": ("precision", "storage"),
    ".onnx": ("precision", "shapes"),
    ".gguf": ("context", "quantize", "activations"),
}


class Build(NamedTuple):
    program: pu.Program | pu.ModuleProgram
    pipeline: pu.Pipeline | pu.Module | None = None
    examples: Sequence[Example] = ()


class SourceFile:
    """Opening one runs it if it is Python, and otherwise reads nothing yet."""

    def __init__(self, text: str) -> None:
        file, _, name = text.rpartition(":")
        has_name = Path(file).suffix.lower() in (".pum", ".py")
        self.path, self.name = Path(file if has_name else text), name if has_name else None
        self.kind = self.path.suffix.lower()
        if not self.path.is_file():
            raise click.UsageError(f"There is no file {self.path}.")
        if self.kind not in _SUFFIXES:
            raise click.UsageError(
                f"Can't tell what {self.path} is. Give FILE.pum, FILE.py:NAME, MODEL.pt2, .onnx, .gguf or FILE.pmx."
            )
        self._generator = self._find_generator() if self.kind == ".py" else None

    @property
    def option_names(self) -> Collection[str]:
        return self._generator.options if self._generator else _MODEL_OPTIONS.get(self.kind, ())

    def pipelines(self, target: pu.Target, options: Mapping[str, str]) -> list[tuple[Any, Any]]:
        """A pipeline or module with its schedule or schedules. A .pum file may have several, unless one was named."""
        if self._generator is not None:
            with self._users_code():
                return [self._generator.generate(target, self._generator.parse_options(options))]
        self._check_options(options)
        if self.kind == ".pmx":
            raise click.UsageError(f"{self.path} is already compiled. Give the file that it was built from.")
        if self.kind == ".gguf":
            raise click.UsageError(f"{self.path} is a language model. Use `pumice generate`, `chat` or `build`.")
        if self.kind == ".pt2":
            return [(_nn().pipeline(self.path, precision=options.get("precision"), name=self.path.stem), None)]
        if self.kind == ".onnx":
            return [(onnx.pipeline(self.path, **_onnx.build_options(options)), None)]
        parsed = pu.parse(self.path)
        return [parsed[name] for name in ([self.name] if self.name else parsed.names)]

    def pipeline(self, target: pu.Target, options: Mapping[str, str]) -> tuple[Any, Any]:
        pairs = self.pipelines(target, options)
        if len(names := [pipeline.name for pipeline, _ in pairs]) > 1:
            raise click.UsageError(f"{self.path} has {', '.join(names)}. Choose one, as in {self.path}:{names[0]}.")
        return pairs[0]

    def builds(
        self, target: pu.Target | Sequence[pu.Target], options: Mapping[str, str], only_one: bool = False
    ) -> list[Build]:
        """With several targets, each program has a variant for each."""
        targets = [target] if isinstance(target, pu.Target) else list(target)
        if self.kind == ".pmx":
            self._check_options(options)
            program, examples = pu.aot.read(self.path)
            return [Build(program, None, examples)]
        if self.kind == ".pt2":
            self._check_options(options)
            programs = [_nn().build(self.path, target=each, name=self.path.stem, **options) for each in targets]
            return [Build(pu.aot.combine_variants(programs))]
        if self.kind == ".gguf":
            self._check_options(options)
            return [Build(pu.aot.combine_variants([self._language_model(each, options) for each in targets]))]
        if self._generator is not None and self._generator.takes_target and len(targets) > 1:
            builds = [self.builds(each, options)[0] for each in targets]
            return [Build(pu.aot.combine_variants([each.program for each in builds]), builds[0].pipeline)]
        if self.kind == ".onnx":
            self._check_options(options)
            programs = [onnx.build(self.path, target=each, **_onnx.build_options(options)) for each in targets]
            return [Build(pu.aot.combine_variants(programs))]
        pairs = [self.pipeline(targets[0], options)] if only_one else self.pipelines(targets[0], options)
        return [Build(pu.build(pipeline, schedule=schedule, target=targets), pipeline) for pipeline, schedule in pairs]

    def _language_model(self, target: pu.Target, options: Mapping[str, str]) -> pu.ModuleProgram:
        from .. import llm

        context = click.INT(options["context"]) if "context" in options else None
        name = re.sub(r"^(?=\d)|\W", "_", self.path.stem, flags=re.ASCII)
        quantize, activations = options.get("quantize"), options.get("activations")
        return llm.build(
            self.path, quantize=quantize, context=context, target=target, activations=activations, name=name
        )

    def _check_options(self, options: Mapping[str, str]) -> None:
        if unknown := [name for name in options if name not in self.option_names]:
            known = f"Its options are {', '.join(self.option_names)}" if self.option_names else "It takes none"
            raise click.UsageError(f"{self.path} has no option {unknown[0]}. {known}.")

    def _find_generator(self) -> Any:
        from pumice.aot import Generator

        sys.path.insert(0, str(self.path.resolve().parent))  # as Python does for a script
        with self._users_code():
            names = runpy.run_path(str(self.path), run_name="generators")
        generators = [name for name, value in names.items() if isinstance(value, Generator)]
        found = names.get(self.name or (generators[0] if len(generators) == 1 else ""))
        if isinstance(found, pu.Pipeline | pu.Module):
            return Generator(lambda: found)
        if not isinstance(found, Generator) and not inspect.isfunction(found):
            advice = f"Its generators are {', '.join(generators)}" if generators else "Mark one with @pu.generator"
            problem = f"has no generator {self.name}" if self.name else f"needs a name, as in {self.path}:NAME"
            raise click.UsageError(f"{self.path} {problem}. {advice}.")
        return found if isinstance(found, Generator) else Generator(found)

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        """Reports an exception at the user's own line."""
        try:
            yield
        except pu.PumiceError:
            raise
        except Exception as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)
            ]
            where = f"{self.path}:{lines[-1]}" if lines else self.path
            raise click.ClickException(f"{where}: {type(error).__name__}: {error}") from error


def chosen_entry(subject: object, entry: str | None) -> str | None:
    """The entry that --entry names, if `subject` is a module of any kind. For a pipeline it is None."""
    names = subject.entries if isinstance(subject, pu.ModuleProgram) else subject
    if not isinstance(names, Mapping):
        if entry is not None:
            raise click.UsageError("--entry goes with a module, but this is one pipeline. Remove it.")
        return None
    if entry is None and len(names) == 1:
        return str(*names)
    if entry not in names:
        problem = "This is a module" if entry is None else f"There is no entry {entry}"
        raise click.UsageError(f"{problem}. Choose with --entry from {', '.join(names)}.")
    return entry


def _nn() -> Any:
    try:
        import torch  # noqa: F401
    except ImportError:
        raise click.ClickException("Reading a .pt2 model needs PyTorch. Install it with `pip install torch`.") from None
    from .. import nn

    return nn
