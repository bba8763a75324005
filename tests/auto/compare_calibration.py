"""Times the benchmarks under a calibrated model, as a multiple of their time under the family's shipped one.

    python tests/auto/compare_calibration.py gpu.json [SUITE|NAME]...

Each benchmark is timed with its written schedule and with an automatic one. Several are built at once, in processes
that take turns on the device. Results aren't checked here: `pumice bench` does that.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import filelock
import numpy as np
import pumice as pu
from pumice.apps.bench.comparison import SUITES
from pumice.apps.bench.registry import select
from pumice.toolkit import find_target

MODELS = ("mobilenet_v3_small", "resnet50", "vit_b16", "minilm", "gpt2")


def programs_of(name, targets):
    """For each kind of schedule, the program for each target, and then the arguments of a call."""
    if name in MODELS:
        import torch
        from pumice.apps import nn
        from pumice.apps.models import zoo

        torch.set_num_threads(1)
        model, inputs = zoo.in_type(*zoo.build(name), torch.float16)
        exported = torch.export.export(model, inputs)
        return {"model": [nn.build(exported, target=each) for each in targets]}, [each.numpy() for each in inputs]
    (benchmark,) = select([name])
    cases = [benchmark.make(target) for target in targets]
    written = [pu.build(case.pipeline, schedule=case.schedule, target=each) for case, each in zip(cases, targets)]
    automatic = [pu.build(cases[0].pipeline, target=each) for each in targets]
    return {"written": written, "automatic": automatic}, cases[0].arguments


def compare(calibrated, lock_path, name):
    """For each kind of schedule, the seconds under the two models, or None if their kernels are the same."""
    with pu.Device() as device:
        programs, arguments = programs_of(name, (device.target, replace(device.target, calibration=calibrated)))
        found = dict.fromkeys(programs)
        for kind, pair in programs.items():
            if len({tuple(kernel.spirv for kernel in program.kernels) for program in pair}) > 1:
                both = [pu.Executable(program, device) for program in pair]
                with filelock.FileLock(lock_path):
                    resident = [device.array(each) if isinstance(each, np.ndarray) else each for each in arguments]
                    rounds, start = [], time.monotonic()
                    while len(rounds) < 2 or time.monotonic() - start < 0.7:
                        rounds.append([each.time(*resident[: len(pair[0].inputs)]) for each in both])
                found[kind] = [min(times) for times in zip(*rounds)]
    return found


def main(path, *patterns):
    os.environ.update(PUMICE_CALIBRATION="0", PUMICE_TUNING="0", PUMICE_JOBS="1", OMP_NUM_THREADS="1")
    names = [each.name for each in select(patterns or (*MODELS, *SUITES)) if not each.measures]
    ratios = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(min(os.cpu_count(), 14), multiprocessing.get_context("spawn")) as pool,
    ):
        for name, found in zip(names, pool.map(partial(compare, find_target(path).model, f"{folder}/lock"), names)):
            for kind, seconds in found.items():
                ratios.setdefault(kind, []).append(seconds[1] / seconds[0] if seconds else 1.0)
                times = "{:.4f} ms shipped, {:.4f} ms calibrated".format(*np.multiply(seconds, 1e3)) if seconds else ""
                print(f"{name:<24}{kind:<11}{ratios[kind][-1]:.3f}  {times or 'the same kernels'}", flush=True)
    ratios["all"] = [ratio for each in ratios.values() for ratio in each]
    print("Geometric means:", json.dumps({kind: round(statistics.geometric_mean(ratios[kind]), 3) for kind in ratios}))


if __name__ == "__main__":
    main(*sys.argv[1:])
