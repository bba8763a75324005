"""From kernels to a Program: their order and barriers, their memory, and the numbers that the host computes."""
