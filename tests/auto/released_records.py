"""The pipelines behind `records_1/`, and the script that wrote their tuning records.

The records were written by release 0.1.0 (commit 5b4fa3a), with `python -m auto.released_records FOLDER` run in
`tests/`. Never write them again with a later version: their use is to show that old records still apply.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pumice as pu
from auto import catalogue
from pumice.apps import linalg
from pumice.apps.imaging import APPS
from pumice.autoschedule import choose_schedule, records
from pumice.autoschedule.choices import Choices
from pumice.frontend.pipeline import as_pipeline
from pumice.lower.analysis.bounds_inference import infer_bounds
from pumice.runtime.profiles import find_target


def attention(causal=False):
    query, key, value = (pu.Input(name, pu.f16, (8, 512, 32)) for name in "qkv")
    return linalg.Attention(query, key, value, causal=causal).out


# Only the choices of these pipelines' kernels are recorded, so each must be recognised by its structure.
KERNELS = {
    "product": ("nvidia-hopper", lambda: catalogue.dense_layer(128, 256, 256)),
    "convolutions": ("nvidia-hopper", lambda: catalogue.convolutions(28, 32)),
    "attention": ("nvidia-hopper", attention),
    "softmax": ("nvidia-hopper", lambda: catalogue.softmax((12, 197), 197)),
    "row reduction": ("nvidia-hopper", lambda: catalogue.whole_sum(("H", "W"))),
    "column reduction": ("nvidia-hopper", lambda: catalogue.column_argmax((30000, 64))),
    "shared reads": ("nvidia-hopper", lambda: catalogue.distances(4, 2000, 4096)),
    "stencils": ("nvidia-hopper", lambda: catalogue.separable((2048, 2048))),
    "transpose": ("nvidia-hopper", lambda: catalogue.transpose((2048, 1024))),
    "histogram": ("nvidia-hopper", lambda: catalogue.histogram((1, 1024, 1024))),
    "scan": ("nvidia-hopper", lambda: catalogue.running_sum((64, 5000))),
    "on a processor": ("lavapipe", lambda: catalogue.variance(512, 1024)),
}
# These have a record of their own, which is found by the pipeline's text and holds a schedule.
PIPELINES = {
    "blur": ("nvidia-hopper", APPS["blur"].algorithm),
    "causal attention": ("nvidia-hopper", lambda: attention(causal=True)),
    "library softmax": ("lavapipe", lambda: linalg.Softmax(pu.Input("x", pu.f32, ("R", 300))).out),
}


def decisions(pipeline, target, overrides):
    """The schedule that these overrides lead to, and the option taken at each decision about a kernel."""
    choices = Choices(overrides)
    schedule = choose_schedule(infer_bounds(pipeline), target, {}, choices)
    kernels = set(choices.subjects.values())
    return schedule, {key: options for key, options in choices.options.items() if key[0] in kernels}


def write(folder):
    """Records the second-best option of every decision, so that a record which is ignored shows."""
    os.environ["PUMICE_CACHE_DIR"] = scratch = str(folder / "scratch")
    expected = {}
    for name, (target_name, make) in (KERNELS | PIPELINES).items():
        pipeline, target = as_pipeline(make()), find_target(target_name)
        second_best = {key: options[1] for key, options in decisions(pipeline, target, {})[1].items()}
        schedule, offered = decisions(pipeline, target, second_best)
        taken = {key: options[0] for key, options in offered.items()}
        record = records.TuningRecord({}, schedule.to_text(pipeline), 1e-3, records.to_rows(taken))
        path = records.save(pipeline, target, record, taken if name in KERNELS else {})
        if name in KERNELS:
            path.unlink()
        expected[name] = records.to_rows(taken) if name in KERNELS else record.schedule
    shutil.copytree(Path(scratch, "tuning"), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("lock"))
    shutil.rmtree(scratch)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
