"""How well the networks of a view predict the rows that they left out."""

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aebgpu.kernels.stack import Stack, Visits
from aebgpu.ops.pbp.predict import predict
from aebgpu.pbp.likelihoods.base import Likelihood
from aebgpu.pbp.networks.ensemble import Outputs
from aebgpu.pbp.networks.view import base_noise
from aebgpu.pbp.threads import serial_torch
from aebgpu.pbp.training.feed import Feed


class Validation:
    """Scores several fits at once, on the device."""

    def __init__(self, feeds: list[Feed], width: int, members: int, likelihood: Likelihood) -> None:
        self._fits = len(feeds)
        self._likelihood = likelihood
        self._visits = Visits([rows for feed in feeds for rows in feed.held_out.left_out(width, members)])
        folds = [(feed.held_out, fold) for feed in feeds for fold in feed.held_out.folds(members)]
        self._targets = self._by_fit(pad_sequence([held.targets[fold] for held, fold in folds], batch_first=True))
        weights = pad_sequence([held.weights[fold] for held, fold in folds], batch_first=True)
        weights = weights.double().reshape(self._fits, -1)
        self._shares = weights / weights.sum(1, keepdim=True).clamp(min=1e-300)

    def loss(self, stack: Stack) -> Tensor:
        """(fits,), which is zero for one that left no row out."""
        mean, var = predict(stack, self._visits)
        with serial_torch():
            log_noise = base_noise(stack.noise).log().float()[:, None].expand(-1, mean.shape[1], -1)
            outputs = Outputs(self._by_fit(mean), self._by_fit(var), self._by_fit(log_noise), mean.new_zeros(()))
            return self._likelihood.loss(outputs, self._targets, self._shares)

    def _by_fit(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (self._fits, -1)).flatten(1, 2)
