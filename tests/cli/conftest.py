import shlex
import sys

import pytest
from click.testing import CliRunner
from pumice.apps.cli import main

BLUR = """\
pipeline blur(img: f32[H, W], gain: f32) -> out[H, W] {
    edge = repeat_edge(img)
    rows[y, x] = (edge[y, x - 1] + edge[y, x] + edge[y, x + 1]) / 3
    out[y, x] = gain * (rows[y - 1, x] + rows[y, x] + rows[y + 1, x]) / 3
}
schedule blur {
    out.gpu_tile((y, x), (yo, xo), (yi, xi), (8, 16))
    rows.compute_at(out, xo).gpu_threads(y, x)
}
"""


@pytest.fixture
def pumice(tmp_path, monkeypatch):
    """Runs a command line in an empty folder that holds blur.pum. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "blur.pum").write_text(BLUR)

    def run(line, status=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
