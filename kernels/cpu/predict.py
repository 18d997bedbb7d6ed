"""The forward pass of a stack of networks, with the slabs of rows shared among the cores."""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.cpu import shuffles, simd, slab
from aebgpu.kernels.cpu.jit import kernel
from aebgpu.kernels.cpu.order import row_at, start_order
from aebgpu.kernels.cpu.simd import LANES, padded, pointer, store
from aebgpu.kernels.cpu.threads import run_interruptibly
from aebgpu.kernels.stack import Stack, Visits

_FEW_ROWS = 3  # are quicker one by one than in a slab


@kernel
def _predict(
    thread: int, threads: int, cancelled: Any, plan: Any, means: Any, variances: Any, table: Any, out: Any
) -> None:
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    first = plan[0]
    last = plan[-2]
    total = plan[-1]
    features = first.inputs - 1
    memory = simd.aligned(total.z + total.z_square + total.weights + LANES)
    chosen = np.empty(LANES, np.int64)
    for network in range(len(means)):
        kept = pointer(memory.ctypes.data)
        scratch = kept + total.z
        square = scratch + total.z_square
        mean = pointer(means[network].ctypes.data)
        var = pointer(variances[network].ctypes.data)
        slab.square_means(plan, mean, square)

        visit = table[network]
        x = pointer(visit[0])
        order = start_order(visit, np.int64(0))
        slabs = padded(visit[5]) // LANES
        start = slabs * thread // threads * LANES
        stop = min(slabs * (thread + 1) // threads * LANES, visit[5])
        while start < stop and not cancelled[0]:
            rows = LANES if stop - start > _FEW_ROWS else 1
            if rows == 1:
                row = x + row_at(order, start) * features
                for i in range(0, first.inputs, LANES):
                    store(kept + first.z + i, slab.read_inputs(row, i, first))
            else:
                slab.choose(visit, order, start, stop, features, chosen)
                slab.gather(x, chosen, first, kept + first.z)
            slab.forward(plan, slab.together(rows, 1, total.z), mean, var, square, kept, scratch)
            for moment, source in enumerate((kept + last.mean, kept + last.var)):
                to = pointer(out[moment, network, start].ctypes.data)
                shuffles.copy_transposed(to, last.width, source, rows, last.width, min(rows, stop - start))
            start += rows
    simd.swap_float_mode(mode)


def predict(stack: Stack, visits: Visits, out: Tensor) -> None:
    _, networks, rows, _ = out.shape
    work = stack.shape.weights * networks * rows // 4
    plan = slab.lay_out(stack.shape.sizes)
    run_interruptibly(_predict, rows // LANES, work, plan, stack.mean, stack.var, visits.table, out)
