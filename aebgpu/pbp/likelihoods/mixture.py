"""The predictive distribution of a regression."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.pbp.checks import seeded_generator, whole
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import CPU, Form
from aebgpu.pbp.likelihoods.components import Components, Members, Support
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.threads import on_all_cores

_CRPS_CELLS = 192


class Mixture:
    """One mixture of Gaussians for each row and target. If the target is bounded, mass beyond a bound lies on it.

    `PBPRegressor.predict_distribution` returns it. Its arrays are shaped like `y` and in its units, and are of the
    kind that was passed to that.

    Attributes
    ----------
    mean : array of shape (rows,) or (rows, targets)
    std : array
        Of a new observation, so with the noise.
    epistemic_var : array
        The model's own uncertainty about the mean, which more data would shrink.
    aleatoric_var : array
        The variance of the noise. With `epistemic_var` it sums to `std ** 2`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from aebgpu import PBPRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> d = PBPRegressor(random_state=0).fit(X[5:], y[5:]).predict_distribution(X[:5])
    >>> d
    Mixture(rows=5, targets=1)
    >>> lower, upper = d.interval(0.9)
    >>> bool((lower >= 0).all())
    True
    """

    def __init__(self, members: Members, support: Support, flat: bool, is_declared: bool, form: Form) -> None:
        self._members = members
        self._support = support
        self._flat = flat
        self._is_declared = is_declared
        self._form = form

    def __repr__(self) -> str:
        rows, targets = self._members.centre.shape
        return f"Mixture(rows={rows}, targets={targets})"

    @property
    def mean(self) -> Any:
        return self._give(self._members.centre.clone())

    @property
    def std(self) -> Any:
        return self._give(self._variances.sum(0).sqrt() * self._support.scale)

    @property
    def epistemic_var(self) -> Any:
        return self._give(self._variances[0] * self._support.scale.square())

    @property
    def aleatoric_var(self) -> Any:
        return self._give(self._variances[1] * self._support.scale.square())

    def log_prob(self, y: Any) -> Any:
        """The log-likelihood of each value of `y`, which is shaped like `mean`.

        Under `target="auto"` and `"real"` it is the log density of the mixture without bounds. That has the same mean,
        and the same variance unless a share's two bounds leave less room. Under `"positive"` and `"share"` it is a log
        density between the bounds, and a log probability on them. Under `"count"` it is a log probability.
        """
        y = self._read(y)
        if self._is_declared:
            check_support(y, self._support.raw_low, self._support.raw_high, self._support.is_whole)
        function = self._log_likelihood if self._is_declared else self._log_density
        return self._give(self._by_block(lambda rows, mixed: function(y[rows], mixed), censored=self._is_declared))

    def cdf(self, y: Any) -> Any:
        """The probability of a value at or below each one of `y`, which is shaped like `mean`."""
        y = self._read(y)
        return self._give(self._by_block(lambda rows, mixed: self._cdf(y[rows], mixed)))

    def crps(self, y: Any) -> Any:
        """The continuous ranked probability score ∫ (cdf(t) − [y ≤ t])² dt of each value of `y`. Lower is better."""
        y = self._read(y)
        return self._give(self._by_block(lambda rows, mixed: self._crps(y[rows], mixed), copies=_CRPS_CELLS // 4))

    @ordinary_tensors()
    def quantile(self, q: Any) -> Any:
        """The value below which lies the share `q` of each mixture. Several `q` go along a new first axis."""
        levels = np.asarray(arrays.on_host(q), np.float64)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must be a number, or a list of numbers, strictly between 0 and 1, not {q!r}.")

        def find(_rows: slice, mixed: Components) -> Tensor:
            return self._support.raw(torch.stack([mixed.quantile(float(level)) for level in levels.flat]))

        found = self._by_block(find, leading=(levels.size,))
        return self._give(found if levels.ndim else found[0])

    def interval(self, level: float = 0.9) -> tuple[Any, Any]:
        """The lower and upper ends of the central interval that holds the share `level` of each mixture."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, not {level!r}.")
        lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return lower, upper

    @ordinary_tensors()
    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """Observations, drawn independently for each row, along a new first axis."""
        count = whole("n_samples", n_samples)
        seed = seeded_generator(random_state).initial_seed()

        def draw(rows: slice, mixed: Components) -> Tensor:
            generator = torch.Generator().manual_seed(seed + (rows.start << 31) + rows.start)
            size = count, rows.stop - rows.start, 1
            ends = mixed.shares.flatten().cumsum(0).float().cpu()[:-1]
            chosen = torch.searchsorted(ends, torch.rand(size, generator=generator, dtype=torch.float32))
            mean, std = (each.take_along_dim(chosen.to(each.device), 0) for each in mixed[1:])
            noise = torch.randn(std.shape, generator=generator, dtype=torch.float32)
            return self._support.raw(torch.addcmul(mean, std, noise.to(std.device)))

        return self._give(self._by_block(draw, leading=(count,), copies=count // 40 + 1, sized_for=CPU))

    @cached_property
    def _variances(self) -> Tensor:
        """(2, rows, targets): the epistemic and the aleatoric ones."""
        centre = self._members.centre
        variances = centre.new_empty(2, *centre.shape)
        for rows in arrays.blocks(len(centre), 8 * self._members.var[0].numel(), centre.device):
            members = Members(*(each[rows] for each in self._members))
            variances[:, rows] = torch.stack(self._support.variances(members))
        return variances

    def _log_density(self, y: Tensor, mixed: Components) -> Tensor:
        return mixed.log_density(self._support.standard(y)) - self._support.scale.log()

    def _log_likelihood(self, y: Tensor, mixed: Components) -> Tensor:
        support = self._support
        half = 0.5 * support.is_whole
        at_or_below = mixed.log_cdf(support.standard(y + half))
        at_or_above = mixed.mirrored().log_cdf(-support.standard(y - half))
        if support.is_whole:  # the difference of two tail probabilities, in the smaller tail
            below = mixed.log_cdf(support.standard(y - half))
            above = mixed.mirrored().log_cdf(-support.standard(y + half))
            tail = torch.minimum(at_or_below, at_or_above)
            inside = tail + (-(torch.where(at_or_below < at_or_above, below, above) - tail).expm1()).log()
        else:
            inside = self._log_density(y, mixed)
        return torch.where(y <= support.raw_low, at_or_below, torch.where(y >= support.raw_high, at_or_above, inside))

    def _cdf(self, y: Tensor, mixed: Components) -> Tensor:
        support = self._support
        below = mixed.cdf(support.standard(y.floor() + 0.5 if support.is_whole else y))
        return self._bounded(y, below)

    def _bounded(self, y: Tensor, below: Tensor) -> Tensor:
        return torch.where(y < self._support.raw_low, 0, torch.where(y >= self._support.raw_high, 1, below))

    def _crps(self, y: Tensor, mixed: Components) -> Tensor:
        """The midpoint rule, on cells that widen away from the bulk and have an edge at y. A count's are whole."""
        centre = self._support.standard(self._support.raw((mixed.shares * mixed.means).sum(0)))
        width = (mixed.shares * mixed.stds.log()).sum(0).exp()
        ends = (mixed.means - 6 * mixed.stds).amin(0), (mixed.means + 6 * mixed.stds).amax(0)
        first, last = (((end.clamp(self._support.low, self._support.high) - centre) / width).asinh() for end in ends)
        steps = torch.linspace(0, 1, _CRPS_CELLS, dtype=y.dtype, device=y.device)[:, None, None]
        edges = self._support.raw(centre + width * torch.lerp(first, last, steps).sinh())
        edges = torch.cat([edges, y[None]]).sort(0).values
        middles = (edges[1:] + edges[:-1]) / 2
        nodes = (edges[1:].ceil() + edges[:-1].floor()) / 2 if self._support.is_whole else middles
        below = self._bounded(middles, mixed.cdf(self._support.standard(nodes)))
        return ((below - (middles > y).double()).square() * edges.diff(dim=0)).sum(0)

    def _read(self, y: Any) -> Tensor:
        y = arrays.as_array(y, "y", (1, 2))
        centre = self._members.centre
        if tuple(y.reshape(len(y), -1).shape) != centre.shape:
            raise ValueError(f"y has shape {tuple(y.shape)}, but the predictions {tuple(self.mean.shape)}.")
        return checked_finite(arrays.take(y.reshape(len(y), -1), slice(None), centre.device).double())

    def _by_block(
        self,
        function: Callable[[slice, Components], Tensor],
        leading: tuple[int, ...] = (),
        copies: int = 1,
        censored: bool = True,
        sized_for: torch.device | None = None,
    ) -> Tensor:
        """(*leading, rows, targets): `function` of each block of rows and of their components."""
        centre = self._members.centre
        result = centre.new_empty(*leading, *centre.shape)

        def fill(rows: slice) -> None:
            members = Members(*(each[rows] for each in self._members))
            result[..., rows, :] = function(rows, self._support.components(members, censored=censored))

        size = 8 * copies * len(self._support.noise.shares) * self._members.var[0].numel()
        blocks = arrays.blocks(len(centre), size, sized_for or centre.device)
        on_all_cores([functools.partial(fill, rows) for rows in blocks], centre.device)
        return result

    def _give(self, values: Tensor) -> Any:
        return self._form.give(values.squeeze(-1) if self._flat else values)


def checked_finite(y: Tensor) -> Tensor:
    """`y` (rows, targets), if every value can be squared."""
    is_usable = y.abs() < 1e150
    if not is_usable.all():
        row, column = is_usable.logical_not().nonzero()[0].tolist()
        raise arrays.unusable(y[row, column].item(), f"row {row}, column {column}", "y")
    return y


def check_support(y: Tensor, low: Tensor | float, high: Tensor | float, is_whole: bool) -> None:
    is_outside = (y < low) | (y > high) | ((y != y.round()) & is_whole)
    if is_outside.any():
        row, column = is_outside.nonzero()[0].tolist()
        raise ValueError(
            f"y is {y[row, column].item():g} in row {row} (counting from 0), which its `target` rules out. "
            "Mend the value, or pass another target, such as 'real'."
        )
