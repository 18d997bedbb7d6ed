"""Other ways to predict with error bars, behind one interface."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gpytorch
import numpy as np
import torch
from ngboost import NGBRegressor
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor
from torch.distributions import Normal

from bench.accuracy import rival_networks as networks
from bench.accuracy.rival_networks import Examples

GP_STEPS = 500
BOOSTING_STAGES = 500

Predictor = Callable[[Examples, Tensor, int], Normal]
"""From standardised training rows, test inputs and a width, to an equal mixture over axis 0."""


class Rival(NamedTuple):
    predictor: Predictor
    settings: str

    def __call__(
        self, X: np.ndarray, y: np.ndarray, X_test: np.ndarray, y_test: np.ndarray, width: int, seed: int
    ) -> tuple[float, float]:
        """The test RMSE and mean log-likelihood, in the target's units."""
        scaler, centre, scale = StandardScaler().fit(X), float(y.mean()), float(y.std())
        x, x_test, target, test_target = (
            torch.tensor(array, dtype=torch.float32)
            for array in (
                scaler.transform(X),
                scaler.transform(X_test),
                (y - centre) / scale,
                (y_test - centre) / scale,
            )
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            components = self.predictor(Examples(x, target), x_test, width)
        rmse = (components.mean.mean(0) - test_target).square().mean().sqrt().item()
        return rmse * scale, networks.mixture_log_prob(components, test_target).mean().item() - math.log(scale)


def _set_aside_validation(rows: Examples) -> tuple[Examples, Examples]:
    validation, training = torch.randperm(len(rows.y)).tensor_split([len(rows.y) // 10])
    return Examples(rows.x[training], rows.y[training]), Examples(rows.x[validation], rows.y[validation])


def _network(kind: Callable[..., networks.Networks], depth: int, rows: Examples, x_test: Tensor, width: int) -> Normal:
    training, validation = _set_aside_validation(rows)
    model = kind([rows.x.shape[1], *[width] * depth], len(training.y))
    validation_losses = networks.train(model, training, validation)
    with torch.no_grad():
        return model.components(x_test, validation_losses)


class _SparseGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing_points: Tensor) -> None:
        distribution = gpytorch.variational.NaturalVariationalDistribution(len(inducing_points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing_points, distribution))
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=inducing_points.shape[1]))
        self.kernel.base_kernel.lengthscale = math.sqrt(inducing_points.shape[1])
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def _sparse_gp(rows: Examples, x_test: Tensor, width: int) -> Normal:
    x, y = rows.x.double(), rows.y.double()
    model = _SparseGP(x[torch.randperm(len(y))[:width]]).double()
    bound = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(y))
    optimizers = [
        gpytorch.optim.NGD(model.variational_parameters(), len(y), lr=0.3),
        torch.optim.Adam(model.hyperparameters(), lr=0.1),
    ]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, GP_STEPS) for optimizer in optimizers]
    for _ in range(GP_STEPS):
        batch = torch.randperm(len(y))[:512]
        model.zero_grad()
        (-bound(model(x[batch]), y[batch])).backward()
        for stepper in (*optimizers, *schedules):
            stepper.step()
    with torch.no_grad():
        predictive = model.eval().likelihood(model(x_test.double()))
        return Normal(predictive.mean[None], predictive.stddev[None])


def _ngboost(rows: Examples, x_test: Tensor, _width: int) -> Normal:
    (x, y), (x_validation, y_validation) = ([t.double().numpy() for t in part] for part in _set_aside_validation(rows))
    seed = torch.initial_seed()
    model = NGBRegressor(
        Base=DecisionTreeRegressor(max_depth=3, random_state=seed),
        n_estimators=BOOSTING_STAGES,
        learning_rate=0.05,
        minibatch_frac=min(1.0, 8000 / len(y)),
        verbose=False,
        random_state=seed,
    ).fit(x, y, x_validation, y_validation, early_stopping_rounds=50)
    predictive = model.pred_dist(x_test.double().numpy(), max_iter=model.best_val_loss_itr + 1)
    return Normal(torch.tensor(predictive.loc)[None], torch.tensor(predictive.scale)[None])


NETWORK_TRAINING = (
    f"The rival networks have ReLUs and take up to {networks.STEPS:,} steps of Adam, from a rate of "
    f"{networks.LEARNING_RATE} with cosine decay, on batches of a fortieth of the rows (32 to 256). They and NGBoost "
    "set a tenth of the training rows aside, to stop early and to choose settings, and are not refitted on it."
)

RIVALS = {
    **{
        f"BP {depth}": Rival(
            partial(_network, networks.Backpropagation, depth),
            f"Backpropagation at depth {depth}; weight decay from {networks.Backpropagation.WEIGHT_DECAYS}; "
            "Gaussian noise from the larger of the validation and training errors.",
        )
        for depth in range(1, 5)
    },
    "VI": Rival(
        partial(_network, networks.VariationalInference, 1),
        "Mean-field variational inference with local reparameterisation and learned noise; "
        f"the prior's standard deviation from {networks.VariationalInference.PRIOR_STDS}.",
    ),
    "Sparse GP": Rival(
        _sparse_gp,
        "GPyTorch's variational GP with as many learned inducing points as hidden units, as in the slides; "
        f"RBF kernel with a length for each input; {GP_STEPS} steps of natural gradients and Adam on 512 rows.",
    ),
    "Ensemble": Rival(
        partial(_network, networks.DeepEnsemble, 1),
        f"A deep ensemble: the mixture of {networks.DeepEnsemble.MEMBERS} networks that predict a mean and a variance.",
    ),
    "MC dropout": Rival(
        partial(_network, networks.MonteCarloDropout, 1),
        f"Dropout on the hidden units at a rate from {networks.MonteCarloDropout.RATES}; "
        "Gaussian noise from the larger of the validation and training errors.",
    ),
    "NGBoost": Rival(
        _ngboost,
        f"Normal distribution; up to {BOOSTING_STAGES} stages of depth-3 trees at a rate of 0.05, "
        "each on at most 8,000 rows; stops after 50 stages without gain.",
    ),
}
