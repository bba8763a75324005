"""What the `models` suite measures. It needs PyTorch, so it is imported only when one of those benchmarks runs."""
