"""The forward pass of a stack of networks, with the slabs of rows spread over the cores."""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.cpu import simd, slab
from aebgpu.kernels.cpu.jit import kernel
from aebgpu.kernels.cpu.order import start_order
from aebgpu.kernels.cpu.simd import LANES, padded, pointer
from aebgpu.kernels.cpu.threads import run_in_parallel
from aebgpu.kernels.stack import Stack, Visits


@kernel
def _predict(thread: int, threads: int, plan: Any, means: Any, variances: Any, table: Any, out: Any) -> None:
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    first, last, total = plan[0], plan[-2], plan[-1]
    memory = simd.aligned(total.z + total.z_square + LANES * padded(first.inputs) + total.weights)
    chosen, kept = np.empty(LANES, np.int64), pointer(memory.ctypes.data)
    scratch = kept + total.z
    rows = scratch + total.z_square
    square = rows + LANES * padded(first.inputs)
    for network in range(len(means)):
        mean, var, visit = pointer(means[network].ctypes.data), pointer(variances[network].ctypes.data), table[network]
        order, count = start_order(visit, 0), visit[5]
        for i in range(plan[1].weights, total.weights):
            square[i] = mean[i] * mean[i]
        slabs = padded(count) // LANES
        for start in range(slabs * thread // threads * LANES, slabs * (thread + 1) // threads * LANES, LANES):
            slab.gather(visit, order, start, count, first, chosen, rows)
            slab.forward(plan, rows, mean, var, square, kept, scratch)
            for lane in range(min(LANES, count - start)):
                for k in range(last.width):
                    out[0, network, start + lane, k] = memory[last.mean + k * LANES + lane]
                    out[1, network, start + lane, k] = memory[last.var + k * LANES + lane]
    simd.swap_float_mode(mode)


def predict(stack: Stack, visits: Visits, out: Tensor) -> None:
    _, networks, rows, _ = out.shape
    work = stack.shape.weights * networks * rows // 4
    run_in_parallel(
        _predict, rows // LANES, work, slab.lay_out(stack.shape.sizes), stack.mean, stack.var, visits.table, out
    )
