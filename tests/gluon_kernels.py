from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def gluon_bump(x, BLOCK: gl.constexpr, num_warps: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [num_warps], [0])
    index = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout=layout)
    gl.store(x + index, gl.load(x + index) + 1)
