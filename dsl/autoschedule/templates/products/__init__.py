"""The templates for sums of products: with a matrix on both sides, or with a vector on one."""
