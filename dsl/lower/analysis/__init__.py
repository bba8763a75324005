"""What the algorithm alone determines: exact indices, the region of every Func, and the checks on each call."""
