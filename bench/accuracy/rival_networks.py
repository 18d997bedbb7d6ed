"""The rivals that are neural networks, in plain torch.

Each holds several networks side by side, on axis 0 of every parameter: the members of an ensemble, or one network for
each candidate setting. That makes a search over settings cost little more than one fit.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

STEPS = 4000
LEARNING_RATE = 0.01
_CHECK_EVERY = 50
_PATIENCE = 1500
_DRAWS = 200


class Examples(NamedTuple):
    x: Tensor
    y: Tensor


class Networks(nn.Module):
    def __init__(self, n_networks: int, sizes: list[int]) -> None:
        super().__init__()
        self.n_networks = n_networks
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for n_in, n_out in itertools.pairwise(sizes):  # as torch.nn.Linear starts
            self.weights.append(torch.empty(n_networks, n_in, n_out).uniform_(-1, 1) / math.sqrt(n_in))
            self.biases.append(torch.empty(n_networks, 1, n_out).uniform_(-1, 1) / math.sqrt(n_in))

    def forward(self, x: Tensor) -> Tensor:
        """(rows, inputs) to (networks, rows, outputs)."""
        z = self.layer(0, x.expand(self.n_networks, *x.shape))
        for index in range(1, len(self.weights)):
            z = self.layer(index, z.relu())
        return z

    def layer(self, index: int, z: Tensor) -> Tensor:
        return torch.baddbmm(self.biases[index], z, self.weights[index])

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """What each network minimises."""
        return self.validation_loss(x, y)

    def validation_loss(self, x: Tensor, y: Tensor) -> Tensor:
        """What picks each network's stopping point, and the best network."""
        return (self(x)[..., 0] - y).square().mean(-1)

    def components(self, x: Tensor, validation_losses: Tensor) -> Normal:
        """The predictive distribution, as an equal mixture over axis 0."""
        best = validation_losses.argmin()
        return Normal(self(x)[best].T, validation_losses[best].sqrt())

    def draws(self, x: Tensor, n_draws: int) -> Tensor:
        """(draws, networks, rows), for networks that are random."""
        return torch.stack([self(x)[..., 0] for _ in range(n_draws)])


class Backpropagation(Networks):
    WEIGHT_DECAYS = (1e-6, 1e-4, 1e-3)

    def __init__(self, sizes: list[int], _n_rows: int) -> None:
        super().__init__(len(self.WEIGHT_DECAYS), [*sizes, 1])

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        squared_norms = sum(weight.square().sum((1, 2)) for weight in self.weights)
        return super().loss(x, y) + torch.tensor(self.WEIGHT_DECAYS) * squared_norms


class DeepEnsemble(Networks):
    MEMBERS = 5

    def __init__(self, sizes: list[int], _n_rows: int) -> None:
        super().__init__(self.MEMBERS, [*sizes, 2])

    def validation_loss(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.components(x).log_prob(y).mean(-1)

    def components(self, x: Tensor, validation_losses: Tensor | None = None) -> Normal:
        mean, raw_var = self(x).unbind(-1)
        return Normal(mean, (nn.functional.softplus(raw_var) + 1e-6).sqrt(), validate_args=False)


class MonteCarloDropout(Networks):
    RATES = (0.005, 0.01, 0.05, 0.1)

    def __init__(self, sizes: list[int], _n_rows: int) -> None:
        super().__init__(len(self.RATES), [*sizes, 1])
        self.rates = torch.tensor(self.RATES)[:, None, None]

    def layer(self, index: int, z: Tensor) -> Tensor:
        if index > 0:  # with so few inputs, dropping one does harm
            z = z * (torch.rand(z.shape) >= self.rates) / (1 - self.rates)
        return super().layer(index, z)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return super().validation_loss(x, y)

    def validation_loss(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.averaged(x) - y).square().mean(-1)

    def averaged(self, x: Tensor) -> Tensor:
        """With one hidden layer, the mean over all masks is exactly the network without dropout."""
        hidden = super().layer(0, x.expand(self.n_networks, *x.shape)).relu()
        return super().layer(1, hidden)[..., 0]

    def components(self, x: Tensor, validation_losses: Tensor) -> Normal:
        best = validation_losses.argmin()
        return Normal(self.draws(x, _DRAWS)[:, best], validation_losses[best].sqrt())


class VariationalInference(Networks):
    """Independent Gaussian weights, trained on the evidence lower bound with local reparameterisation."""

    PRIOR_STDS = (0.3, 1.0, 3.0)

    def __init__(self, sizes: list[int], n_rows: int) -> None:
        super().__init__(len(self.PRIOR_STDS), [*sizes, 1])
        self.n_rows = n_rows
        self.log_vars = nn.ParameterList(torch.full_like(weight, -9.0) for weight in self.weights)
        self.log_noise_std = nn.Parameter(torch.full((self.n_networks, 1), -1.0))
        self.prior_var = torch.tensor(self.PRIOR_STDS)[:, None, None] ** 2

    def layer(self, index: int, z: Tensor) -> Tensor:
        std = (z.square() @ self.log_vars[index].exp() + 1e-12).sqrt()
        return super().layer(index, z) + std * torch.randn_like(std)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        divergence = sum(  # from the prior, less a constant
            ((log_var.exp() + mean.square()) / self.prior_var - log_var).sum((1, 2)) / 2
            for mean, log_var in zip(self.weights, self.log_vars, strict=True)
        )
        return divergence / self.n_rows - self.noisy(self(x)[..., 0]).log_prob(y).mean(-1)

    def validation_loss(self, x: Tensor, y: Tensor) -> Tensor:
        return -mixture_log_prob(self.noisy(self.draws(x, 10)), y).mean(-1)

    def components(self, x: Tensor, validation_losses: Tensor) -> Normal:
        best = validation_losses.argmin()
        return Normal(self.draws(x, _DRAWS)[:, best], self.log_noise_std[best].exp())

    def noisy(self, outputs: Tensor) -> Normal:
        return Normal(outputs, self.log_noise_std.exp(), validate_args=False)


def mixture_log_prob(components: Normal, y: Tensor) -> Tensor:
    return components.log_prob(y).logsumexp(0) - math.log(len(components.mean))


def train(networks: Networks, training: Examples, validation: Examples) -> Tensor:
    """Leave each network at its own best validation loss, and return its loss there."""
    parameters = list(networks.parameters())
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)
    batch_size = min(max(len(training.y) // 40, 32), 256)
    best_losses = torch.full((networks.n_networks,), math.inf)
    best_parameters = [parameter.detach().clone() for parameter in parameters]
    epochs = (torch.randperm(len(training.y)).split(batch_size) for _ in itertools.count())
    last_gain = 0
    for step, rows in zip(range(1, STEPS + 1), itertools.chain.from_iterable(epochs), strict=False):
        optimizer.zero_grad()
        networks.loss(training.x[rows], training.y[rows]).sum().backward()
        optimizer.step()
        if step % _CHECK_EVERY:
            continue
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 + math.cos(math.pi * step / STEPS)) / 2
        with torch.no_grad():
            losses = networks.validation_loss(*validation)
            gained = losses < best_losses
            for kept, current in zip([best_losses, *best_parameters], [losses, *parameters], strict=True):
                kept[gained] = current[gained]
        last_gain = step if gained.any() else last_gain
        if step - last_gain >= _PATIENCE:
            break
    for parameter, best in zip(parameters, best_parameters, strict=True):
        parameter.data = best
    with torch.no_grad():  # a few validation rows can look better than the training rows, which is only luck
        return best_losses.maximum(networks.validation_loss(*training))
