"""The forward pass of a slab: one vector of rows, in which each unit has one vector for each of its fields."""

import functools
from typing import Any

import numpy as np

from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.jit import device_function, subroutine
from aebgpu.kernels.cpu.moments import rectify
from aebgpu.kernels.cpu.order import row_at
from aebgpu.kernels.cpu.simd import LANES, load, padded, pointer, splat, store

# Offsets into what a slab keeps for the rest of its step, and into scratch that the next slab overwrites.
_KEPT, _SCRATCH = ("z", "z_var", "mean", "var"), ("z_square", "cdf", "density")
_LAYER = np.dtype(
    [*((name, np.int64) for name in ("inputs", "width", "weights", "sums", *_KEPT, *_SCRATCH)), ("scale", "f4")], True
)


@functools.lru_cache(maxsize=8)
def lay_out(sizes: tuple[int, ...]) -> np.ndarray:
    """One record a layer, and a last one whose offsets are the totals. The z are its inputs, scaled by 1/√n."""
    plan = np.zeros(len(sizes), _LAYER)
    plan["inputs"], plan["width"][:-1] = np.add(sizes, 1), sizes[1:]
    plan["scale"] = plan["inputs"] ** -0.5
    inputs, width = -(-plan["inputs"] // LANES) * LANES, plan["width"]
    plan["weights"][1:], plan["sums"][1:] = np.cumsum(plan["inputs"] * width)[:-1], np.cumsum(inputs * width)[:-1]
    for fields, counts in ((_KEPT, [inputs, inputs, width, width]), (_SCRATCH, [inputs] * 3)):
        extents = LANES * np.transpose(counts)
        for name, starts in zip(fields, (extents.cumsum().reshape(extents.shape) - extents).T, strict=True):
            plan[name] = starts
    return plan


@subroutine
def multiply(
    out: Any, out_step: int, a: Any, a_step: int, a_depth: int, b: Any, b_depth: int, count: int, depth: int, add: bool
) -> None:
    """For i < count, set or `add` to vector i of `out` the sum over k < depth of number a[i, k] times vector b[k]."""
    for first in range(0, count, 8):
        last = min(count - 1 - first, 7)  # past the end, the last row is repeated
        a0 = a + first * a_step
        a1, a2, a3 = a0 + min(1, last) * a_step, a0 + min(2, last) * a_step, a0 + min(3, last) * a_step
        a4, a5, a6 = a0 + min(4, last) * a_step, a0 + min(5, last) * a_step, a0 + min(6, last) * a_step
        a7 = a0 + last * a_step
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
        for k in range(depth):
            lanes, at = load(b + k * b_depth), k * a_depth
            s0, s1, s2, s3 = s0 + lanes * a0[at], s1 + lanes * a1[at], s2 + lanes * a2[at], s3 + lanes * a3[at]
            s4, s5, s6, s7 = s4 + lanes * a4[at], s5 + lanes * a5[at], s6 + lanes * a6[at], s7 + lanes * a7[at]
        sums = s0, s1, s2, s3, s4, s5, s6, s7
        for i in range(8):
            if i <= last:
                to = out + (first + i) * out_step
                store(to, load(to) + sums[i] if add else sums[i])


@device_function
def apply_weights(out: Any, weights: Any, inputs: Any, layer: Any, add: bool) -> None:
    multiply(out, LANES, weights, layer.inputs, 1, inputs, LANES, layer.width, layer.inputs, add)


@subroutine
def gather(visit: Any, order: Any, start: int, stop: int, layer: Any, chosen: Any, rows: Any) -> None:
    """Copy the scaled inputs of a slab to `rows`, row by row, and their indices to `chosen`."""
    x, features, stride, scale = pointer(visit[0]), layer.inputs - 1, padded(layer.inputs), layer.scale
    for lane in range(LANES):  # lanes past `stop` repeat the last row
        chosen[lane] = row_at(order, min(start + lane, stop - 1))
        simd.prefetch_row(x + chosen[lane] * features, features)
    for lane in range(LANES):
        source, to = x + chosen[lane] * features, rows + lane * stride
        store(to + (stride - LANES), 0)
        for i in range(0, features - LANES + 1, LANES):
            store(to + i, load(source + i) * scale)
        for i in range(features - features % LANES, features):
            to[i] = source[i] * scale
        to[features] = scale


@subroutine
def forward(plan: Any, rows: Any, mean: Any, var: Any, square: Any, kept: Any, scratch: Any) -> None:
    """Run gathered `rows` through weights with the given means, variances and squared means."""
    for index in range(len(plan) - 1):
        layer = plan[index]
        z, z_var, z_square = kept + layer.z, kept + layer.z_var, scratch + layer.z_square
        if index == 0:
            for i in range(0, layer.inputs, LANES):
                simd.transpose(z + i * LANES, rows + i, padded(layer.inputs))
            for at in range(0, layer.inputs * LANES, LANES):
                store(z_square + at, load(z + at) * load(z + at))
        else:
            _rectify_inputs(layer, kept + plan[index - 1].mean, kept + plan[index - 1].var, kept, scratch)
        apply_weights(kept + layer.mean, mean + layer.weights, z, layer, False)
        apply_weights(kept + layer.var, var + layer.weights, z_square, layer, False)
        if index > 0:
            apply_weights(kept + layer.var, square + layer.weights, z_var, layer, True)


@device_function
def _rectify_inputs(layer: Any, mean: Any, var: Any, kept: Any, scratch: Any) -> None:
    z, z_var, z_square, scale = kept + layer.z, kept + layer.z_var, scratch + layer.z_square, layer.scale
    cdf, density, bias = scratch + layer.cdf, scratch + layer.density, (layer.inputs - 1) * LANES
    for at in range(0, bias, LANES):
        out_mean, out_var, out_cdf, out_density = rectify(load(mean + at), load(var + at))
        out_mean, out_var = out_mean * scale, out_var * (scale * scale)
        store(z + at, out_mean)
        store(z_var + at, out_var)
        store(z_square + at, out_mean * out_mean + out_var)
        store(cdf + at, out_cdf)
        store(density + at, out_density)
    store(z + bias, scale)
    store(z_var + bias, 0)
    store(z_square + bias, scale * scale)
