"""Gaussian noise on the network's outputs."""

import math

import torch
from torch import Tensor

from aebgpu.nn.gaussian import Gaussian, require_alike
from aebgpu.nn.steering import steered
from aebgpu.nn.tape import Taped
from aebgpu.ops.pbp import likelihoods

_PRIOR_SHAPE = 6.0


class GaussianLikelihood(Taped):
    """y = output + noise, with a Gaussian noise whose level is learnt.

    Called as `likelihood(output, y)`, it gives log Z = log N(y | mean, var + noise_var), one value for each row.
    The output is a `Gaussian` (rows, ...), and y has its shape, or lacks only a last dimension of one.

    Parameters
    ----------
    n_outputs : int, default 1
        One noise level for all outputs, or one for each of `n_outputs` on the last dimension.
    noise_var : float, default 1.2
        The noise variance to start from.
    device, dtype : optional
        Those of the network.

    Attributes
    ----------
    a, b : Tensor of shape (n_outputs,)
        The posterior Gamma(a, b) of the noise precision, which `optim.ADF` updates. By default it starts at (6, 6).
    noise_var : Tensor of shape (n_outputs,)
        b / (a − 1).
    log_noise_var : Parameter
        Its logarithm, which a gradient optimizer can train.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> likelihood = nn.GaussianLikelihood(noise_var=1.0)
    >>> output = nn.Gaussian(torch.zeros(2, 1), torch.full((2, 1), 3.0))
    >>> likelihood(output, torch.tensor([0.0, 2.0])).detach()
    tensor([-1.6121, -2.1121])
    >>> likelihood.predictive(output).std.tolist()
    [[2.0], [2.0]]
    """

    a: Tensor

    def __init__(
        self, n_outputs: int = 1, *, noise_var: float = 1.2, device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        if n_outputs < 1:
            raise ValueError(f"n_outputs must be at least 1, not {n_outputs}")
        if not 0 < noise_var < math.inf:
            raise ValueError(f"noise_var must be positive and finite, not {noise_var}")
        super().__init__()
        self.register_buffer("a", torch.full((n_outputs,), _PRIOR_SHAPE, device=device, dtype=dtype))
        self.log_noise_var = torch.nn.Parameter(torch.full_like(self.a, math.log(noise_var)))

    @property
    def noise_var(self) -> Tensor:
        return self.log_noise_var.exp()

    @property
    def b(self) -> Tensor:
        return self.noise_var * (self.a - 1)

    def forward(self, output: Gaussian, y: Tensor) -> Tensor:
        """log Z = log N(y | mean, var + noise_var), one value for each row on dimension 0."""
        y = self._targets(output, y)
        if not (key := self.tape_key()):
            return _log_density((y - output.mean).square(), output.var + self.noise_var)

        # ADF sees an outlier as if it lay at the limit, so that one row cannot wreck the weights. The value stays.
        leaves = [output.mean, output.var, self.log_noise_var]
        with torch.no_grad():
            noise_var = self.noise_var
            slope, precision, by_log_noise = likelihoods.gaussian(y, output.mean, output.var, noise_var)
            slope = slope + (y - y)  # an infinite target is no outlier: its NaN makes ADF skip the step
            slopes = [slope, by_log_noise / noise_var, by_log_noise]
            log_z = _log_density((y - output.mean).square(), output.var + noise_var)
        if y.requires_grad:
            leaves.append(y)
            slopes.append(-slope)
        return steered(log_z, key, [slope, precision, output.var.detach()], leaves, slopes)

    def expected_log_prob(self, output: Gaussian, y: Tensor) -> Tensor:
        """E log N(y | f, noise_var) over f ~ `output`, for each row: the data term of variational inference."""
        return _log_density((self._targets(output, y) - output.mean).square() + output.var, self.noise_var)

    def predictive(self, output: Gaussian) -> Gaussian:
        """The distribution of y: `output` with the noise added."""
        self._check(output)
        return Gaussian(output.mean, output.var + self.noise_var)

    def _check(self, output: Gaussian) -> None:
        require_gaussian(output)
        require_alike("the output", output.mean, "the likelihood", self.log_noise_var)
        shape = tuple(output.mean.shape)
        n_outputs = self.a.shape[0]
        if not shape or (n_outputs > 1 and (len(shape) < 2 or shape[-1] != n_outputs)):
            raise ValueError(f"the output has shape {shape}, but the likelihood needs (rows, ..., {n_outputs})")

    def _targets(self, output: Gaussian, y: Tensor) -> Tensor:
        self._check(output)
        if not isinstance(y, Tensor):
            raise TypeError(f"y must be a tensor, not {type(y).__name__}")
        require_alike("y", y, "the output", output.mean)
        if output.mean.shape not in (y.shape, (*y.shape, 1)):
            raise ValueError(f"y has shape {tuple(y.shape)}, but the output has shape {tuple(output.mean.shape)}")
        return y.reshape(output.mean.shape)


def require_gaussian(output: Gaussian) -> None:
    if not isinstance(output, Gaussian):
        raise TypeError(f"the output must be an aebgpu.nn.Gaussian, not {type(output).__name__}")


def row_sums(each: Tensor) -> Tensor:
    return each if each.ndim == 1 else each.flatten(1).sum(1)


def _log_density(squared_error: Tensor, var: Tensor) -> Tensor:
    return row_sums(-0.5 * torch.log(2 * math.pi * var).addcdiv(squared_error, var))
