"""`PBPRegressor` as a BoTorch model."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from aebgpu.pbp import PBPRegressor, fit_many
from aebgpu.pbp.checks import seeded_generator
from aebgpu.pbp.likelihoods.gaussian import Regression
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.networks.draws import Sampler
from aebgpu.pbp.networks.ensemble import in_torch
from aebgpu.pbp.records import map_tensors

try:
    from botorch.acquisition.objective import PosteriorTransform
    from botorch.models.model import Model
    from botorch.posteriors import GPyTorchPosterior, Posterior
    from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
    from linear_operator import to_linear_operator
except ModuleNotFoundError as error:
    raise ImportError("aebgpu.botorch needs BoTorch. Install it with: pip install 'aebgpu[botorch]'") from error

__all__ = ["PBPModel"]

_MANY_ROWS = 1000  # with which the networks outweigh the head, and the ramps' kinks cost an optimiser many more steps


class PBPModel(Model):
    """A surrogate with a joint Gaussian posterior that is differentiable in the candidates. It is fitted when made.

    Each output has its own `PBPRegressor`. The posterior has that estimator's mean μ and epistemic variance σ², and
    cov(f(a), f(b)) = σ(a) σ(b) ρ(a, b), where ρ is the correlation of the functions that `sample_functions` draws.

    Parameters
    ----------
    train_X : Tensor of shape (n, d)
    train_Y : Tensor of shape (n, m)
        Neither needs to be normalised.
    **parameters
        Of `PBPRegressor`, except `target`, which is "real". From 1,000 rows on, `ramps` is False unless given.
        Without a `random_state`, torch's generator gives one.

    Attributes
    ----------
    estimators : list of PBPRegressor
        One for each output.

    Examples
    --------
    >>> import torch
    >>> from botorch.acquisition import qLogExpectedImprovement
    >>> from aebgpu.botorch import PBPModel
    >>> X = torch.linspace(0, 1, 8, dtype=torch.float64)[:, None]
    >>> Y = -((X - 0.35) ** 2)
    >>> model = PBPModel(X, Y, random_state=0)
    >>> candidates = torch.rand(5, 3, 1, dtype=torch.float64)
    >>> model.posterior(candidates).mean.shape
    torch.Size([5, 3, 1])
    >>> qLogExpectedImprovement(model, best_f=Y.max())(candidates).shape
    torch.Size([5])
    """

    def __init__(self, train_X: Tensor, train_Y: Tensor, **parameters: Any) -> None:
        super().__init__()
        _check_observations(train_X, train_Y)
        if "target" in parameters or "train_Yvar" in parameters:
            raise ValueError("PBPModel has real targets and learns their noise. Leave out target and train_Yvar.")
        if parameters.get("random_state") is None:
            parameters["random_state"] = int(torch.randint(2**31 - 1, ()))
        parameters.setdefault("ramps", len(train_X) < _MANY_ROWS)
        estimator = PBPRegressor(target="real", **parameters)
        self._adopt(fit_many(estimator, [(train_X, y) for y in train_Y.unbind(1)]))

    @property
    def num_outputs(self) -> int:
        return len(self.estimators)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    @ordinary_tensors()
    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The distribution of the outputs, joint across each batch's q candidates.

        Parameters
        ----------
        X : Tensor of shape (..., q, d)
        output_indices : list of int, optional
        observation_noise : bool or Tensor of shape (..., 1 or q, m)
            Whether to add the learnt noise, or the variances of a noise to add instead.
        posterior_transform : PosteriorTransform, optional

        Returns
        -------
        GPyTorchPosterior
            Over (..., q, m), on the device and in the precision of `X`.
        """
        width = self.estimators[0].n_features_in_
        if X.ndim < 2 or X.shape[-1] != width or not X.is_floating_point():
            raise ValueError(f"X must hold floats in the shape (..., q, {width}), not {X.dtype} in {tuple(X.shape)}.")
        if X.device not in self._processes:
            self._processes[X.device] = [_Process(estimator, X.device) for estimator in self.estimators]

        normals = []
        for index in range(self.num_outputs) if output_indices is None else output_indices:
            mean, covariance = self._processes[X.device][index](X, with_noise=observation_noise is True)
            if isinstance(observation_noise, Tensor):
                noise = observation_noise.expand(*mean.shape, self.num_outputs)[..., index]
                covariance = covariance + noise.diag_embed()
            normals.append(MultivariateNormal(mean.to(X.dtype), to_linear_operator(covariance.to(X.dtype))))
        joint = normals[0] if len(normals) == 1 else MultitaskMultivariateNormal.from_independent_mvns(normals)
        posterior = GPyTorchPosterior(joint)
        return posterior if posterior_transform is None else posterior_transform(posterior)

    def condition_on_observations(self, X: Tensor, Y: Tensor) -> Self:
        """A new model that has also learnt the rows `X` (n, d) and `Y` (n, m), by one pass of `partial_fit`."""
        _check_observations(X, Y)
        if Y.shape[1] != self.num_outputs:
            raise ValueError(f"Y has {Y.shape[1]} outputs, but the model has {self.num_outputs}.")
        return self._with([copy.copy(each).partial_fit(X, y) for each, y in zip(self.estimators, Y.T, strict=True)])

    def subset_output(self, idcs: Sequence[int]) -> Self:
        """A model of only those outputs."""
        return self._with([self.estimators[index] for index in idcs])

    def _with(self, estimators: list[PBPRegressor]) -> Self:
        twin = copy.copy(self)
        twin._adopt(estimators)
        return twin

    def _adopt(self, estimators: list[PBPRegressor]) -> None:
        self.estimators = estimators
        self._processes: dict[torch.device, list[_Process]] = {}


class _Process:
    """One output's Gaussian process. It works in float64, since L-BFGS's line search fails on float32's rounding."""

    def __init__(self, estimator: PBPRegressor, device: torch.device) -> None:
        def widened(tensor: Tensor) -> Tensor:
            return tensor.to(device, torch.float64 if tensor.is_floating_point() else tensor.dtype)

        self._model = map_tensors(estimator.model_, widened)
        self._sampler = Sampler(self._model.ensemble, seeded_generator(self._model.seed))

    def __call__(self, X: Tensor, with_noise: bool) -> tuple[Tensor, Tensor]:
        """The mean (..., q) and the covariance (..., q, q)."""
        model = self._model
        likelihood = model.likelihood
        assert isinstance(likelihood, Regression)
        inputs = model.inputs(X.flatten(0, -2))
        parts = model.ensemble.parts(inputs, in_torch)
        ignorance = model.ignorance.variance(X.flatten(0, -2))
        outputs = model.ensemble.pool(parts).doubting(ignorance)
        mean, var = (each.view(X.shape[:-1]) for each in likelihood.moments(outputs))
        total = likelihood.mean_and_std(outputs)[1].view_as(var).square() if with_noise else var
        if X.shape[-2] == 1:
            return mean, total[..., None]

        factors = self._sampler.factors(inputs, parts, outputs, ignorance, located=1)
        own, doubt = (factor.permute(2, 1, 0) for factor in factors)
        by_term = torch.cat([likelihood.draws(outputs, own, 0 * own), likelihood.draws(outputs, 0 * doubt, doubt)])
        deviations = by_term.T.unflatten(0, mean.shape) - mean[..., None]
        shared = (1 - torch.finfo(X.dtype).eps ** 0.5) * var  # a little less, as candidates may repeat
        root = deviations * (shared / deviations.square().sum(-1)).sqrt()[..., None]
        return mean, root @ root.mT + (total - shared).diag_embed()


def _check_observations(X: Tensor, Y: Tensor) -> None:
    if not (isinstance(X, Tensor) and isinstance(Y, Tensor)):
        raise TypeError(f"PBPModel takes tensors, not {type(X).__name__} and {type(Y).__name__}. Use torch.as_tensor.")
    if X.ndim != 2 or Y.ndim != 2 or len(X) != len(Y) or 0 in Y.shape:
        raise ValueError(
            f"PBPModel needs inputs (n, d) and outputs (n, m), without batches, not {tuple(X.shape)} and "
            f"{tuple(Y.shape)}. Give a single output its column by Y.unsqueeze(-1)."
        )
