"""The settings of `make fuzz`."""

import os
import secrets


def case_count(default):
    return int(os.environ.get("PUMICE_FUZZ_CASES", default))


def run_seed():
    seed = os.environ.get("PUMICE_FUZZ_SEED") or secrets.token_hex(4)
    print(f"PUMICE_FUZZ_SEED={seed}")  # Pytest shows this beside any failure, so that it can be repeated.
    return seed
