"""One module a suite. A function under `@benchmark` in any of them is found without being listed."""
