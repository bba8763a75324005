"""Rules about the shape of the source that the linters can't express."""

import ast
from collections import Counter, defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = {"dsl": "pumice", "runtime": "pumice.runtime", "apps": "pumice.apps"}


@cache
def modules():
    """The package and the syntax tree of each module, by the module's name."""
    found = {}
    for folder, root in PACKAGES.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            package = ".".join([root, *path.relative_to(ROOT / folder).parts[:-1]])
            name = package if path.stem == "__init__" else f"{package}.{path.stem}"
            found[name] = package, ast.parse(path.read_bytes())
    return found


def imports_that_run(node, package):
    """Includes the imports inside functions, but not those that only a type checker reads."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            pass
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in modules() else base for alias in node.names)
        case _:
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, ast.expr):
                    yield from imports_that_run(child, package)


def cycles_in(graph):
    """Yields cycles until none is left, cutting one edge of each."""
    while True:
        try:
            return TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            graph[cycle[0]].remove(cycle[1])
            yield " -> ".join(cycle)


def test_imports_form_no_cycle_even_when_deferred():
    graph = {name: sorted(set(imports_that_run(tree, package))) for name, (package, tree) in modules().items()}
    assert list(cycles_in(graph)) == []


def test_a_cycle_through_a_function_is_found():
    deferred = ast.parse("def save():\n    from pumice.second import write")
    graph = {"pumice.first": list(imports_that_run(deferred, "pumice")), "pumice.second": ["pumice.first"]}
    assert len(list(cycles_in(graph))) == 1


def test_no_package_of_the_runtime_or_the_autoscheduler_has_over_20_modules():
    counts = Counter(package for package, _ in modules().values())
    limited = [package for package in counts if package.startswith(("pumice.runtime", "pumice.autoschedule"))]
    assert limited and [package for package in limited if counts[package] > 20] == []


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for name, (_, tree) in modules().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}
