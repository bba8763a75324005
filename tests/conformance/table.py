"""Rewrites the table of docs/operators.md from the registry."""

from collections import defaultdict
from pathlib import Path

from pumice.apps.nn import ops
from pumice.apps.nn.registry import definitions

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- The rest is written by `python -m tests.conformance.table`. -->\n"


def table():
    families = defaultdict(lambda: defaultdict(list))
    for name, definition in (*definitions().items(), *definitions(is_complex=True).items()):
        package, _, family = definition.module.rpartition(".")
        operator, _, overload = name.removeprefix("aten::").partition(".")
        if package == ops.__name__ and not operator.startswith("pumice::"):
            families[family][operator].append(overload)
    rows = ["| File | Operators |", "|---|---|"]
    for family, operators in sorted(families.items()):
        ordered = sorted(operators.items(), key=lambda item: item[0].lstrip("_"))
        cells = [f"`{name}`" + (f" ({', '.join(only)})" if all(only) else "") for name, only in ordered]
        rows.append(f"| `{family}.py` | {', '.join(cells)} |")
    return "\n".join(rows) + "\n"


def current_page():
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + table()


if __name__ == "__main__":
    PAGE.write_text(current_page())
