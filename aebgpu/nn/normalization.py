"""Normalisation over the last dimensions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from aebgpu.nn.gaussian import Gaussian, certain, rule_for, split


class LayerNorm(torch.nn.LayerNorm):
    """The moments of (x − x̄) / √(var(x) + eps) · weight + bias, to second order in the divisor's spread.

    At a width of 64 both are within 5% of the output's standard deviation. The error grows as the width falls, and
    where a few elements hold most of the variance. The weight and the bias are ordinary parameters.

    Parameters
    ----------
    normalized_shape, eps, elementwise_affine, bias, device, dtype
        As in `torch.nn.LayerNorm`. The input is (..., *normalized_shape).

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> out = nn.LayerNorm(64)(nn.Gaussian(torch.zeros(8, 64), torch.full((8, 64), 9.0)))
    >>> round(out.std.mean().item(), 2)
    1.0
    """

    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        return _layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """The moments of x / √(mean(x²) + eps) · weight, with the approximation and the error of `LayerNorm`.

    Parameters
    ----------
    normalized_shape, eps, elementwise_affine, device, dtype
        As in `torch.nn.RMSNorm`. The input is (..., *normalized_shape).

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> out = nn.RMSNorm(64)(nn.Gaussian(torch.full((8, 64), 3.0), torch.full((8, 64), 16.0)))
    >>> round(out.mean.mean().item(), 1), round(out.std.mean().item(), 1)
    (0.6, 0.8)
    """

    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        return _rms_norm(x, self.normalized_shape, self.weight, self.eps)


@rule_for(functional.layer_norm)
def _layer_norm(
    input: Tensor | Gaussian, normalized_shape: Sequence[int], weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Gaussian:  # fmt: skip
    mean, var = split(input)
    if var is None:
        return certain(functional.layer_norm(mean, normalized_shape, weight, bias, eps))
    out = _normalized(Gaussian(mean, var), normalized_shape, weight, eps, centred=True)
    return out if bias is None else out + bias


@rule_for(functional.rms_norm)
def _rms_norm(
    input: Tensor | Gaussian, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Gaussian:
    mean, var = split(input)
    if var is None:
        return certain(functional.rms_norm(mean, list(normalized_shape), weight, eps))
    eps = torch.finfo(mean.dtype).eps if eps is None else eps
    return _normalized(Gaussian(mean, var), normalized_shape, weight, eps, centred=False)


def _normalized(x: Gaussian, shape: Sequence[int], weight: Tensor | None, eps: float, centred: bool) -> Gaussian:
    """The moments of z / √S, where z is x, less its average if `centred`, and S = mean(z²) + eps.

    Let z have the mean c and the covariance Σ, with the diagonal u, in units in which E S = 1. Over n elements,

        Cov(z, S) = 2 Σ c / n                    Var S = (4 cᵀ Σ c + 2 tr Σ²) / n²

    and expanding about S = 1 gives

        mean = c (1 + 3/8 Var S) − Cov(z, S) / 2
        var  = u − c Cov(z, S) + c² Var S / 4, times 1 + Var S − 2 u / n.
    """
    if x.mean.shape[-len(shape) :] != tuple(shape):
        raise ValueError(f"the input has shape {tuple(x.mean.shape)}, but must end in {tuple(shape)}")
    dims = tuple(range(-len(shape), 0))
    n = torch.Size(shape).numel()

    def average(values: Tensor) -> Tensor:
        return values.mean(dims, keepdim=True)

    def centre(values: Tensor) -> Tensor:
        return values - average(values) if centred else values

    c = centre(x.mean)
    u = x.var * (1 - 2 / n) + average(x.var) / n if centred else x.var
    unit = average(c.square() + u) + eps
    c = c * unit.rsqrt()
    u = u / unit
    v = x.var / unit

    pull = centre(v * c)  # Σ c
    covariance = 2 / n * pull
    spread = average(4 * c * pull + 2 * u * v) / n  # Var S
    mean = c * (1 + 3 / 8 * spread) - covariance / 2
    first_order = (u - c * covariance + c.square() * spread / 4).clamp(min=0)
    out = Gaussian(mean, first_order * (1 + spread - 2 / n * u).clamp(min=0))
    return out if weight is None else out * weight
