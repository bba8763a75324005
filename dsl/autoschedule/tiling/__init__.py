"""Tile sizes for matrix products: the candidates that fit a target, and a cost model that ranks them."""
