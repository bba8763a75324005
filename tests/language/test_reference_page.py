import re
from pathlib import Path


def test_the_examples_run(device):
    page = Path(__file__).parents[2] / "docs" / "language.md"
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert len(examples) > 5
    exec("\n".join(examples), {})
