"""The examples, as a user runs them. The first two download their weights."""

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

pytestmark = pytest.mark.slow


def run(example, *arguments):
    pytest.importorskip("transformers")
    main = pytest.importorskip(f"pumice.apps.models.{example}").main
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()


@pytest.fixture
def cat(tmp_path):
    Image.fromarray(pytest.importorskip("skimage.data").chelsea()).save(tmp_path / "cat.png")
    return tmp_path / "cat.png"


def test_classify(cat):
    assert "cat" in run("classify", cat)[0]


def test_embed():
    lines = run("embed", "A dog runs", "Taxes rose sharply in May", "A puppy is playing")
    assert [line.split(maxsplit=1)[1] for line in lines] == ["A puppy is playing", "Taxes rose sharply in May"]


def test_segment(cat, tmp_path):
    assert len(run("segment", cat, "--model", "mask2former_reduced", "-o", tmp_path / "out.png")) > 1
    assert np.array(Image.open(tmp_path / "out.png")).shape == (384, 384, 3)
