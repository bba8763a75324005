"""Runs ONNX's own node tests, and judges each as passed, refused or wrong.

python -m tests.onnx_models.node_tests --workers 2      all of them; fails if any is wrong
python -m tests.onnx_models.node_tests resize lstm      those whose names have one of these words
"""

import argparse
import json
import multiprocessing
import sys
import time
import traceback
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
import pumice as pu
from pumice.apps.onnx import backend


@cache
def cases():
    """Generating them takes a few seconds."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def _plain(value):
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _assert_alike(found, expected, rtol, atol):
    """The comparison of ONNX's own runner."""
    if expected is None or isinstance(expected, list):
        assert type(found) is type(expected) and len(found or ()) == len(expected or ())
        for pair in zip(found or (), expected or ()):
            _assert_alike(*pair, rtol, atol)
        return
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (found.dtype, found.shape, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
    elif expected.dtype.name == "bfloat16":
        np.testing.assert_allclose(*[x.astype(np.float32) for x in (found, expected)], max(rtol, 2**-6), atol)
    else:
        np.testing.assert_allclose(found, expected, rtol, atol)


def judged(name):
    """The outcome, and why."""
    case = cases()[name]
    try:
        prepared = backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            _assert_alike(list(prepared.run(_plain(list(inputs)))), _plain(list(expected)), case.rtol, case.atol)
    except pu.UnsupportedError as refusal:
        return "refused", " ".join(str(refusal).split())
    except AssertionError as difference:
        return "wrong", " ".join(str(difference).split())
    except Exception as crash:  # The sweep goes on, and reports it.
        place = traceback.extract_tb(crash.__traceback__)[-1]
        return "wrong", f"{crash!r} at {place.filename}:{place.lineno}"
    return "passed", ""


def _timed(name):
    start = time.perf_counter()
    return name, *judged(name), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--every", type=int, default=1, help="run only each nth test")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--output", help="a file for each test's outcome, as lines of JSON")
    options = parser.parse_args()
    names = [name for name in cases() if not options.words or any(word in name for word in options.words)]
    counts = Counter()
    with multiprocessing.get_context("fork").Pool(options.workers) as pool:
        for record in pool.imap_unordered(_timed, names[options.first :: options.every]):
            name, outcome, reason, _ = record
            counts[outcome] += 1
            if outcome == "wrong" or (options.words and reason):
                print(f"{outcome}: {name}: {reason[:300]}", flush=True)
            if options.output:
                with open(options.output, "a") as file:
                    print(json.dumps(record), file=file)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "refused", "wrong")))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
