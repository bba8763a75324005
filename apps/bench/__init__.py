"""Benchmarks that check their results. Each module in `suites` is a suite; `pumice bench` runs them."""
