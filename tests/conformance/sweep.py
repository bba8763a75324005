"""Checks every entry of `op_db` in every type. Results are appended to a file, so a run that stops can be resumed."""

import argparse
import json
import logging
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path

import torch
from pumice.apps import nn
from pumice.runtime.execution.device import default_device

from .checking import check
from .samples import DTYPES, entries


def record_of(name, dtype, limit, interpret):
    torch.set_num_threads(1)
    logging.disable()  # PyTorch logs each failure to trace, at length
    start = time.process_time()
    outcome = check(name, dtype, limit, nn.interpret if interpret else nn.compile)
    setting = {"device": "interpreter" if interpret else default_device().name, "torch": str(torch.__version__)}
    seconds = round(time.process_time() - start, 2)
    return {"name": name, "dtype": dtype, "status": outcome.status, "seconds": seconds} | asdict(outcome) | setting


def read_records(path):
    """The latest for each entry and type."""
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(record["name"], record["dtype"]): record for record in records}


def run_all(tasks, workers):
    if workers == 1:
        yield from (record_of(*task) for task in tasks)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield from (future.result() for future in as_completed([pool.submit(record_of, *task) for task in tasks]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to check again; by default, all that have no good result yet")
    parser.add_argument("--results", type=Path, default=Path("build/conformance.jsonl"))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--limit", type=int, help="samples of each entry")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--interpret", action="store_true", help="check the definitions alone, with no device")
    options = parser.parse_args()
    if unknown := set(options.names) - set(entries()):
        parser.error(f"op_db has no entry {', '.join(sorted(unknown))}")

    done = {key for key, record in read_records(options.results).items() if record["status"] != "wrong"}
    keys = [(name, dtype) for dtype in options.dtypes for name in options.names or entries()]
    tasks = [(*key, options.limit, options.interpret) for key in keys if options.names or key not in done]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for record in run_all(tasks, options.workers):
        with options.results.open("a") as file:
            print(json.dumps(record), file=file)
        if record["status"] != "absent":
            details = "".join(f"\n    {line}" for line in record["faults"][:3] or record["refusals"][:3])
            print("{status:8}{name} {dtype}: {samples} samples, {seconds} s".format(**record) + details, flush=True)

    records = read_records(options.results)
    for dtype in options.dtypes:
        print(dtype, dict(Counter(records[key]["status"] for key in keys if key[1] == dtype)))
    return any(records[key]["status"] == "wrong" for key in keys)


if __name__ == "__main__":
    sys.exit(main())
