"""Tiles for matrix products and attention: what they need of a device, and the directives that apply them.

The autoscheduler and `pumice.apps.linalg` both schedule with these, and so can a kernel of your own:

    tile = MatmulTile.suiting(target, pu.f16, rows=4096, columns=4096)
    tile.apply(s[total].update(0), pu.f16, i, j, k)
    s[total].update(0).gpu_blocks(pu.Var("row_block"), pu.Var("column_block"))
"""

from .attention import AttentionForm, AttentionSchedule, AttentionShape, AttentionTile, attention_resources
from .attention_tiles import choose_attention_tile
from .matmul import MatmulTile
from .operand_copies import stage_aligned, stage_k_major
from .resources import MatmulOperands, TileResources, tile_resources
from .streaming import stream_right_operand

__all__ = [
    "AttentionForm",
    "AttentionSchedule",
    "AttentionShape",
    "AttentionTile",
    "MatmulOperands",
    "MatmulTile",
    "TileResources",
    "attention_resources",
    "choose_attention_tile",
    "stage_aligned",
    "stage_k_major",
    "stream_right_operand",
    "tile_resources",
]
