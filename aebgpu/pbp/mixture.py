"""The predictive distribution of a regression."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state
from torch import Tensor

from aebgpu.pbp import arrays
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.posterior import Posterior, row_noise
from aebgpu.pbp.settings import whole

NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
NODE_WEIGHTS /= NODE_WEIGHTS.sum()


class Mixture:
    """One mixture of Gaussians for each row and target. Every array is shaped like y, and in its units.

    Each member gives N(mean, var + noise × exp(tail × ξ)) for each node ξ of a quadrature over a standard normal.
    """

    def __init__(self, posterior: Posterior, outputs: Tensor, kind: arrays.Kind, flat: bool) -> None:
        self._posterior, self._outputs, self._kind, self._flat = posterior, outputs.double(), kind, flat
        self._targets, self._scale = posterior.shape.noises, posterior.scaling.y_scale

    @property
    def mean(self) -> Any:
        return self._give(self._raw(self._centre))

    @property
    def std(self) -> Any:
        """Of a new observation, so with the noise."""
        return self._give((self._epistemic + self._aleatoric).sqrt() * self._scale)

    @property
    def epistemic_var(self) -> Any:
        """The model's own uncertainty about the mean, which more data would shrink."""
        return self._give(self._epistemic * self._scale.square())

    @property
    def aleatoric_var(self) -> Any:
        """The variance of the noise."""
        return self._give(self._aleatoric * self._scale.square())

    def log_prob(self, y: Any) -> Any:
        """The log density of each value of `y`."""
        y = arrays.as_array(y, "y", (1, 2))
        if tuple(y.reshape(len(y), -1).shape) != self._centre.shape:
            raise ValueError(f"y has shape {tuple(y.shape)}, but the predictions {tuple(self.mean.shape)}.")
        y = self._posterior.scaling.targets(
            arrays.read(y.reshape(len(y), -1), slice(0, len(y)), self._scale.device, "y")
        )

        def log_density(rows: slice, shares: Tensor, means: Tensor, stds: Tensor) -> Tensor:
            return ((shares / stds).log() - 0.5 * ((y[rows] - means) / stds).square()).logsumexp((0, 1))

        return self._give(self._by_block(log_density) - (math.sqrt(2 * math.pi) * self._scale).log())

    @ordinary_tensors()
    def quantile(self, q: Any) -> Any:
        """The value below which lies the share `q` of each mixture. Several `q` go along a new first axis."""
        levels = np.asarray(arrays.on_host(q), np.float64)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must be a number, or a list of numbers, strictly between 0 and 1, not {q!r}.")
        found = torch.stack([self._by_block(functools.partial(_quantile, float(level))) for level in levels.flat])
        return self._give(self._raw(found if levels.ndim else found[0]))

    def interval(self, level: float = 0.9) -> tuple[Any, Any]:
        """The lower and upper ends of the central interval that holds the share `level` of each mixture."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, not {level!r}.")
        lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return lower, upper

    @ordinary_tensors()
    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """Observations, drawn independently for each row, along a new first axis."""
        count, generator = whole("n_samples", n_samples), seeded_generator(random_state)

        def draw(_rows: slice, shares: Tensor, means: Tensor, stds: Tensor) -> Tensor:
            _, members, rows, _ = stds.shape
            size = count, rows, 1
            node = torch.multinomial(shares.flatten().cpu(), count * rows, True, generator=generator).view(size)
            chosen = (node * members + torch.randint(members, size, generator=generator)).to(stds.device)
            mean, std = (each.expand_as(stds).flatten(0, 1).take_along_dim(chosen, 0) for each in (means, stds))
            return mean + std * torch.randn(std.shape, generator=generator, dtype=std.dtype).to(std.device)

        return self._give(self._raw(self._by_block(draw, sized_for=generator.device)))  # the blocks order the draws

    @functools.cached_property
    def _centre(self) -> Tensor:
        return self._outputs[0, ..., : self._targets].mean(0)

    @functools.cached_property
    def _epistemic(self) -> Tensor:
        mean, var = self._outputs[..., : self._targets]
        return ((mean - self._centre).square_() + var).mean(0) * self._posterior.spread.square()

    @functools.cached_property
    def _aleatoric(self) -> Tensor:
        shares, factors = self._nodes
        noise = row_noise(self._posterior.stack, self._outputs[0]).mean(0) * (shares @ factors)
        return noise.expand_as(self._centre)

    @functools.cached_property
    def _nodes(self) -> tuple[Tensor, Tensor]:
        """The share (nodes,) of each node, and its factors (nodes, targets) on the noise."""
        tail = self._posterior.tail
        nodes, shares = tail.new_tensor([NODES.tolist(), NODE_WEIGHTS.tolist()] if tail.any() else [[0], [1]])
        return shares, nodes.outer(tail).exp()

    def _by_block(
        self, function: Callable[[slice, Tensor, Tensor, Tensor], Tensor], sized_for: torch.device | None = None
    ) -> Tensor:
        """Join `function(rows, shares, means, stds)` over blocks of components (nodes, members, rows, targets)."""
        _, members, count, _ = self._outputs.shape
        (shares, factors), spread, results = self._nodes, self._posterior.spread, []
        for rows in arrays.blocks(count, 4 * len(shares) * members * self._targets, sized_for or self._scale.device):
            mean, var = self._outputs[:, :, rows]
            noise = row_noise(self._posterior.stack, mean) * factors[:, None, None]
            means = self._centre[rows] + spread * (mean[..., : self._targets] - self._centre[rows])
            stds = (spread.square() * var[..., : self._targets] + noise).sqrt()
            results.append(function(rows, shares[:, None, None, None] / members, means, stds))
        return torch.cat(results, -2)

    def _raw(self, scaled: Tensor) -> Tensor:
        return torch.addcmul(self._posterior.scaling.y_shift, scaled, self._scale)

    def _give(self, values: Tensor) -> Any:
        return self._kind.give(values.squeeze(-1) if self._flat else values)


def seeded_generator(random_state: Any) -> torch.Generator:
    """On the CPU, so that a seed gives the same draws on every device."""
    return torch.Generator().manual_seed(int(check_random_state(random_state).randint(2**31)))


def _quantile(level: float, _rows: slice, shares: Tensor, means: Tensor, stds: Tensor) -> Tensor:
    """Newton's method on the probit of the distribution function, which is nearly a line, kept within a bracket."""
    if level > 0.5:  # the lower tail has the precision
        return -_quantile(1 - level, _rows, shares, -means, stds)
    goal = torch.special.ndtri(torch.tensor(level, dtype=torch.float64)).item()
    each, inverse = means + goal * stds, 1 / stds
    low, high, guess = each.amin((0, 1)), each.amax((0, 1)), (shares * each).sum((0, 1))
    tolerance = 1e-5 * stds.amin((0, 1))  # on the last step; the error after it is about its square
    for _ in range(100):
        z = (means - guess) * inverse * math.sqrt(0.5)
        probit = torch.special.ndtri((0.5 * shares * z.erfc()).sum((0, 1)))
        density = z.square_().neg_().exp_().mul_(inverse).mul_(shares).sum((0, 1))
        low, high = torch.where(probit < goal, guess, low), torch.where(probit < goal, high, guess)
        newton = guess - (probit - goal) * torch.exp(-0.5 * probit.square()) / density
        before, guess = guess, torch.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        if ((guess - before).abs() <= tolerance).all():
            break
    return guess
