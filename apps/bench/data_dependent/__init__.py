"""Programs whose work depends on their data, and the standard library. None has a schedule."""
