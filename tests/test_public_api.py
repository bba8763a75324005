"""What Pumice promises: its names and signatures, its commands' options, and the C runtime's declarations.

After a deliberate change, `python tests/test_public_api.py` rewrites public_api.txt. Lines may be added, and a
signature may gain an optional parameter. Anything else breaks users.
"""

import inspect
import re
from importlib import import_module
from pathlib import Path

import click
import pumice as pu
from pumice.apps.cli import main

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ("pumice", "pumice.aot", "pumice.tiling", "pumice.apps.imaging", "pumice.apps.linalg", "pumice.apps.nn")
# Users get these from calls, and never import them.
RETURNED = (
    "pumice.runtime.vulkan.instance.DeviceInfo",
    "pumice.runtime.execution.profile.Profile",
    "pumice.runtime.format.program.Kernel",
    "pumice.report.explanation.Explanation",
)
# These are there for the compiler's own use.
NOT_PROMISED = {"accepts", "call_flat", "calls", "check_rank", "index_nodes", "node", "of"}
NOT_CONSTRUCTED_BY_USERS = {
    "Compiled",
    "CompiledModel",
    "DType",
    "DeviceArray",
    "Expr",
    "Program",
    "Source",
    "StageSchedule",
}


def signature(function):
    """Without annotations, which may be refined."""
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return re.sub(r"<(?:built-in )?function (\S+)[^>]*>", r"\1", text)


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
    elif inspect.isclass(value):
        yield name + ("" if value.__name__ in NOT_CONSTRUCTED_BY_USERS else signature(value))
        ours = [base for base in value.__mro__ if base.__module__.startswith("pumice")]
        members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
        for member in sorted(member for member in members - NOT_PROMISED if not member.startswith("_")):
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
    for path in RETURNED:
        module, _, name = path.rpartition(".")
        yield from list(describe(name, getattr(import_module(module), name)))[1:]
    yield from commands("$ pumice", main)
    for header in ("pumice.h", "pumice_vulkan.h"):
        yield from c_declarations(pu.aot.runtime_directory() / header)


def test_the_public_api_is_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), set(public_api())
    assert {"gone or changed": sorted(pinned - found), "new": sorted(found - pinned)} == {
        "gone or changed": [],
        "new": [],
    }


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
