"""Device functions for the moments of a rectified Gaussian, in float32. `ops/moments.py` defines them."""

import triton
import triton.language as tl


@triton.jit
def mills_ratio(t: tl.tensor) -> tl.tensor:
    """Φ(−t) / φ(t), since `tl.erf` cannot give a small tail: a minimax fit on [0, 14.5], past which φ underflows."""
    u = 1 / (1 + 0.35 * t)
    high = 0.399357942 + u * (-0.641295571 + u * (0.361033045 - u * 0.0730881911))
    return u * (0.349978714 + u * (0.35058587 + u * (0.300347224 + u * (0.264581692 + u * (u * high - 0.0581866275)))))


@triton.jit
def rectify(mean: tl.tensor, var: tl.tensor) -> tuple[tl.tensor, ...]:
    """The mean, var, cdf, tail and density of `ops.moments.Rectified`. Those left unused cost nothing."""
    certain = tl.abs(var) < 1.2e-38  # the GPU flushes subnormal numbers to zero
    inverse_std = tl.rsqrt(tl.where(certain, 1.0, var))
    t = tl.where(certain, 40.0, tl.minimum(tl.abs(mean) * inverse_std, 40.0))
    pdf = 0.3989422804014327 * tl.exp(-0.5 * t * t)
    ratio = mills_ratio(t)
    small = pdf * ratio
    excess = pdf * tl.maximum(1 - t * ratio, 0.0)
    # A number and not a mask: if the moments lie in different layouts, moving a mask aborts the compiler for sm_120.
    positive = tl.where(mean > 0, 1.0, 0.0)
    signed_small = (1 - 2 * positive) * small
    cdf = positive + signed_small
    tail = (1 - positive) - signed_small
    out_mean = tl.where(mean < 0, 0.0, mean) + var * inverse_std * excess  # tl.maximum would hide a NaN
    out_var = var * tl.maximum(cdf - excess * (t + excess), 0.0)
    return out_mean, out_var, cdf, tail, pdf * inverse_std


@triton.jit
def rectify_backward(
    out_mean: tl.tensor, cdf: tl.tensor, tail: tl.tensor, density: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Turn derivatives by the moments after the ReLU into derivatives by those before it."""
    return (
        d_mean * cdf + d_var * (2 * out_mean * tail),
        d_mean * (0.5 * density) + d_var * (cdf - out_mean * density),
    )
