"""What Pumice promises: its names and signatures, its commands' options, and the C runtime's declarations.

After a deliberate change, `make api` rewrites public_api.txt, and docs/api.md from the docstrings. The pin may gain
lines, and a signature may gain an optional parameter. Any other change to it breaks users.
"""

import dis
import inspect
import re
import textwrap
from enum import Enum
from importlib import import_module
from pathlib import Path

import click
import pumice as pu
from pumice.apps.cli import main

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_api.txt")
REFERENCE = ROOT / "docs" / "api.md"
MODULES = (
    "pumice",
    "pumice.aot",
    "pumice.random",
    "pumice.tiling",
    "pumice.toolkit",
    "pumice.tune",
    "pumice.apps.algorithms",
    "pumice.apps.autograd",
    "pumice.apps.imaging",
    "pumice.apps.linalg",
    "pumice.apps.llm",
    "pumice.apps.nn",
    "pumice.apps.onnx",
    "pumice.apps.onnx.backend",
)
# Users get these from calls, and never import them.
RETURNED = (
    "pumice.runtime.execution.pending.PendingCall",
    "pumice.runtime.execution.profile.Profile",
    "pumice.runtime.format.program.Kernel",
)
# These are there for the compiler's own use.
NOT_PROMISED = {
    "accepts",
    "align",
    "call_flat",
    "calls",
    "check_rank",
    "checked_schedules",
    "complex_at",
    "grouped",
    "index_nodes",
    "layout_sizes",
    "node",
    "of",
    "set_strides",
    "set_types",
    "stride_nodes",
}
NOT_CONSTRUCTED_BY_USERS = {
    "Compiled",
    "CompiledModel",
    "CompiledModule",
    "ComplexExpr",
    "DType",
    "DeviceArray",
    "DeviceInfo",
    "Explanation",
    "Expr",
    "GraphOptimizationLevel",
    "GenerationStatistics",
    "LanguageModel",
    "ModuleProgram",
    "NodeOrder",
    "Program",
    "Source",
    "StageSchedule",
}
# Attributes that a constructor sets can't be found by inspecting the class, and most are not promised. These are.
INSTANCE_ATTRIBUTES = {
    "CompiledModel": {"device"},
    "Compiled": {"device", "pipeline", "program", "state"},
    "CompiledModule": {"device", "module", "program", "state"},
    "ComplexExpr": {"imag", "real"},
    "LanguageModel": {"context", "device", "statistics", "stop_tokens", "vocabulary"},
    "Device": {"info", "memory_bytes", "name", "quirks", "target"},
    "Executable": {"device", "program", "state"},
    "Func": {"name"},
    "Generator": {"name", "options"},
    "Input": {"name"},
    "LoadedModule": {"device", "program", "state"},
    "Module": {"name", "states"},
    "Pipeline": {"inputs", "name", "outputs", "states", "updates"},
    "State": {"init", "name"},
    "Tensor": {"dtype", "shape"},
    **{name: {"out"} for name in ("Attention", "LayerNorm", "RmsNorm", "RunningSum", "Softmax", "Total")},
    **{name: {"out", "total"} for name in ("Convolution", "Matmul")},
}


def signature(function):
    """Without annotations, which may be refined."""
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return re.sub(r"<(?:built-in )?function (\S+)[^>]*>", r"\1", text)


def promised_members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("pumice")]
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    methods = [method for base in ours for method in vars(base).values() if inspect.isfunction(method)]
    assigned = {
        step.argval for method in methods for step in dis.get_instructions(method) if step.opname == "STORE_ATTR"
    }
    members |= assigned & INSTANCE_ATTRIBUTES.get(kind.__name__, set())
    return sorted(member for member in members - NOT_PROMISED if not member.startswith("_"))


def documented_operators():
    """The functions that the manual's examples import from pumice.apps.nn.ops."""
    manual = "\n".join(page.read_text() for page in sorted((ROOT / "docs").rglob("*.md")))
    for module, names in re.findall(r"^from (pumice\.apps\.nn\.ops\S*) import (.*)", manual, re.MULTILINE):
        for name in names.split(", "):
            yield f"{module}.{name}", getattr(import_module(module), name)


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
    elif inspect.isclass(value):
        is_constructed = value.__name__ not in NOT_CONSTRUCTED_BY_USERS and not issubclass(value, Enum)
        yield name + (signature(value) if is_constructed else "")
        for member in promised_members(value):
            yield from describe(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name + (signature(value) if inspect.isfunction(value) else "")


def commands(name, command):
    options = [
        each.human_readable_name if isinstance(each, click.Argument) else "|".join(each.opts + each.secondary_opts)
        for each in command.params
    ]
    yield " ".join([name, *options])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from commands(f"{name} {child}", command.get_command(context, child))


def c_declarations(header):
    code = re.sub(r"/\*.*?\*/|^#.*?$|^extern \"C\" \{$|^\}$", "", header.read_text(), flags=re.DOTALL | re.MULTILINE)
    for declaration in re.findall(r"(?:[^;{]|\{[^}]*\})+;", code):
        yield f"{header.name}: {' '.join(declaration.split())}"


def public_api():
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, function in documented_operators():
        yield from describe(name, function)
    for path in RETURNED:
        module, _, name = path.rpartition(".")
        yield from list(describe(name, getattr(import_module(module), name)))[1:]
    yield from commands("$ pumice", main)
    for header in ("pumice.h", "pumice_vulkan.h"):
        yield from c_declarations(pu.aot.runtime_directory() / header)


def prose(value):
    """A docstring as Markdown. Those that dataclasses make up, or that come from Python's own classes, are left out."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def reference_entry(name, value):
    if not inspect.isclass(value) and not inspect.isfunction(value):
        return
    yield f"### `{next(describe(name, value))}`"
    yield prose(value)
    members = (
        {member: getattr(value, member, None) for member in promised_members(value)} if inspect.isclass(value) else {}
    )
    if attributes := [f"`{member}`" for member, found in members.items() if not has_own_entry(found)]:
        yield f"Attributes: {', '.join(attributes)}."
    for member, found in members.items():
        if has_own_entry(found):
            heading = re.sub(r"\(self(, /)?(, )?", "(", next(describe(member, found)))
            yield f"- **`.{heading}`**\n{textwrap.indent(prose(found), '  ')}".rstrip()


def has_own_entry(member):
    return inspect.isfunction(member) or inspect.ismethod(member) or (isinstance(member, property) and member.__doc__)


def reference():
    paragraphs = [
        "# API reference",
        "`make api` generates this page from the docstrings. The C API is in [c.md](c.md).",
    ]
    for module in map(import_module, MODULES):
        values = {name: getattr(module, name) for name in sorted(module.__all__, key=lambda name: (name.lower(), name))}
        paragraphs += [f"## {module.__name__}", prose(module).partition("\n\n")[0]]
        if constants := [
            f"`{name}`" for name, value in values.items() if not (callable(value) or inspect.ismodule(value))
        ]:
            paragraphs.append(f"Constants: {', '.join(constants)}.")
        paragraphs += [paragraph for name, value in values.items() for paragraph in reference_entry(name, value)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def test_the_api_reference_is_current():
    assert REFERENCE.read_text() == reference(), "Run `make api`."


def test_the_public_api_is_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), set(public_api())
    assert {"gone or changed": sorted(pinned - found), "new": sorted(found - pinned)} == {
        "gone or changed": [],
        "new": [],
    }


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
    REFERENCE.write_text(reference())
