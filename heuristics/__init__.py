"""Config generators: decorators that choose the candidates for a generated kernel from its sizes."""

from cachetune.heuristics.gemm import conv_heuristics, matmul_heuristics
from cachetune.heuristics.generators import persistent_reduction, pointwise, reduction, template
from cachetune.heuristics.grids import grid
from cachetune.heuristics.hints import ReductionHint, TileHint
from cachetune.heuristics.shaping import triton_config, triton_config_reduction, triton_config_tiled_reduction

__all__ = [
    "ReductionHint",
    "TileHint",
    "conv_heuristics",
    "grid",
    "matmul_heuristics",
    "persistent_reduction",
    "pointwise",
    "reduction",
    "template",
    "triton_config",
    "triton_config_reduction",
    "triton_config_tiled_reduction",
]
