"""Gaussian noise on the network's outputs."""

import math

import torch
from torch import Tensor

from aebgpu.kernels.constants import MAX_ERROR
from aebgpu.nn.gaussian import Gaussian, require_alike
from aebgpu.nn.tape import Taped

_PRIOR_SHAPE = 6.0


class GaussianLikelihood(Taped):
    """y = output + noise, with one noise level for all outputs or one for each of `n_outputs` on the last dimension.

    The noise precision has the posterior Gamma(a, b), which `optim.ADF` updates; the default start is Gamma(6, 6).
    It is stored as `a` and as the parameter `log_noise_var` = log(b / (a − 1)), which a gradient optimizer can train.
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
        error = self._error(output, y)
        total_var = output.var + self.noise_var
        log_z = _log_density(error.square(), total_var)
        if not self.is_taped():
            return log_z

        # ADF sees an outlier as if it lay at the limit, so that one row cannot wreck the weights. The value stays.
        seen, limit = error.detach(), MAX_ERROR * total_var.detach().sqrt()
        clipped = seen.clamp(-limit, limit) + (error - seen)
        steering = _log_density(clipped.square(), total_var)
        return self.tap((log_z.detach() + (steering - steering.detach()),), (clipped, output.var))[0]

    def expected_log_prob(self, output: Gaussian, y: Tensor) -> Tensor:
        """E log N(y | f, noise_var) over f ~ `output`, for each row: the data term of variational inference."""
        return _log_density(self._error(output, y).square() + output.var, self.noise_var)

    def predictive(self, output: Gaussian) -> Gaussian:
        """The distribution of y: `output` with the noise added."""
        self._check(output)
        return Gaussian(output.mean, output.var + self.noise_var)

    def _check(self, output: Gaussian) -> None:
        if not isinstance(output, Gaussian):
            raise TypeError(f"the output must be an aebgpu.nn.Gaussian, not {type(output).__name__}")
        require_alike("the output", output.mean, "the likelihood", self.log_noise_var)
        shape, n_outputs = tuple(output.mean.shape), len(self.a)
        if not shape or (n_outputs > 1 and (len(shape) < 2 or shape[-1] != n_outputs)):
            raise ValueError(f"the output has shape {shape}, but the likelihood needs (rows, ..., {n_outputs})")

    def _error(self, output: Gaussian, y: Tensor) -> Tensor:
        self._check(output)
        if not isinstance(y, Tensor):
            raise TypeError(f"y must be a tensor, not {type(y).__name__}")
        require_alike("y", y, "the output", output.mean)
        if output.mean.shape not in (y.shape, (*y.shape, 1)):
            raise ValueError(f"y has shape {tuple(y.shape)}, but the output has shape {tuple(output.mean.shape)}")
        return y.reshape(output.mean.shape) - output.mean


def _log_density(squared_error: Tensor, var: Tensor) -> Tensor:
    each = -0.5 * (squared_error / var + torch.log(2 * math.pi * var))
    return each if each.ndim == 1 else each.flatten(1).sum(1)
