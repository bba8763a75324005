"""Reads what PUMICE_DUMP writes."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pumice as pu


def ir_after(pass_name, outputs, **options):
    """The IR after one pass, in a build with these options."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PUMICE_DUMP=folder):
        pu.build(outputs, **options)
        (dump,) = Path(folder).glob(f"*-{pass_name}.txt")
        return dump.read_text(encoding="utf-8")
