"""Checks many random graphs against eager mode, in several processes. It fails if any graph does."""

import argparse
import faulthandler
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from .checking import Verdict, check
from .drawing import draw
from .shrinking import shrunk

_SLOW = 10  # A graph that takes more CPU-seconds than this is mentioned.
_PATIENCE = 150  # After this many seconds on one graph, a worker prints its stack and ends.


def _check_seed(seed, options):
    torch.set_num_threads(1)
    logging.disable()  # PyTorch logs each failure to trace, at length.
    faulthandler.enable()
    faulthandler.dump_traceback_later(_PATIENCE * (10 if options.shrink else 1), exit=True)
    graph, start = draw(seed, options.frontend, options.target), time.process_time()
    outcome = check(graph)
    if (seconds := time.process_time() - start) > _SLOW:
        print(f"Graph {seed} took {seconds:.0f} CPU-seconds", flush=True)
    if options.shrink and outcome.status != "passed":
        graph, outcome = shrunk(graph, outcome)
    faulthandler.cancel_dump_traceback_later()
    return graph, outcome


def _work(seeds, options, deadline, report):
    """Each worker has a pool to itself, so that a crash is blamed on the right graph and loses no other."""
    pool = None
    for seed in seeds:
        if time.monotonic() > deadline:
            break
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))
        try:
            report(*pool.submit(_check_seed, seed, options).result())
        except BrokenProcessPool:
            pool = None
            # The graph isn't drawn again here, since it may be PyTorch that crashed while it was being drawn.
            print(f"The worker crashed or hung on graph {seed}", flush=True)
            report(None, Verdict("failed", f"The worker crashed or hung on graph {seed}"))
        except Exception as problem:  # One fault in the fuzzer itself shouldn't lose the rest of a run.
            print(f"The fuzzer failed on graph {seed}: {problem!r}{problem.__cause__ or ''}", flush=True)
            report(None, Verdict("failed", f"The fuzzer failed on graph {seed}"))
    if pool:
        pool.shutdown()


def _parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="the graphs to check, in place of --first and --count")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no graph after this long")
    parser.add_argument("--frontend", choices=["nn.compile", "torch.compile"], help="by default, the seed decides")
    parser.add_argument("--target", choices=["native", "gpu", "portable"], help="by default, the seed decides")
    parser.add_argument("--shrink", action="store_true", help="cut each graph that doesn't pass down to a small one")
    parser.add_argument("--out", type=Path, help="a folder for the program of each graph that doesn't pass")
    return parser.parse_args()


def main():
    options, start = _parse_options(), time.monotonic()
    seeds = iter(options.seeds or range(options.first, options.first + options.count))
    finished = []

    def report(graph, outcome):
        finished.append((graph, outcome))
        if graph is None or outcome.status == "passed":
            return
        comment = "".join(f"# {line}\n" for line in f"{outcome.status}: {outcome.detail}".splitlines())
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            (options.out / f"{outcome.status}_{graph.seed}.py").write_text(comment + graph.source())
        elif outcome.status == "failed" or options.seeds:
            print(comment + graph.source(), flush=True)

    multiprocessing.set_forkserver_preload(["torch._dynamo", "pumice.apps.nn.api", f"{__package__}.checking"])
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.workers) as threads:
        os.environ.update(PUMICE_CACHE_DIR=cache, PUMICE_JOBS="1", OMP_NUM_THREADS="1")
        arguments = seeds, options, start + options.seconds, report
        for worker in [threads.submit(_work, *arguments) for _ in range(options.workers)]:
            worker.result()
    print(summary(finished), f"in {time.monotonic() - start:.0f} s, with PyTorch {torch.__version__}")
    return any(outcome.status == "failed" for _, outcome in finished)


def summary(finished):
    """The graphs that didn't pass, grouped by their messages with the numbers left out, and then the counts."""
    groups = defaultdict(list)
    for graph, outcome in finished:
        if outcome.status != "passed":
            message = re.sub(r"\d+", "N", " ".join(outcome.detail.split()))
            frontend, seed = (graph.frontend, graph.seed) if graph else ("", outcome.detail)
            groups[outcome.status, frontend, message.partition(" elements:")[0][:150]].append(seed)
    lines = [f"{' '.join(key)}\n    {len(seeds)}: {sorted(seeds)[:12]}" for key, seeds in sorted(groups.items())[::-1]]
    counts = Counter(outcome.status for _, outcome in finished)
    totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "refused", "upstream", "failed"))
    return "\n".join([*lines, f"{len(finished)} graphs: {totals}"])


if __name__ == "__main__":
    sys.exit(main())
