"""Compare regularisers on one tuning budget, with all seeds and candidates trained side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from tqdm import tqdm

from aebgpu import MatrixNormalPrior

NONE, WEIGHT_DECAY, DROPOUT, PRIOR = METHODS = ("None", "Weight decay", "Dropout", "Prior")
LEARNING_RATE = 5e-3
UPDATES = 10
_ROWS_AT_ONCE = 250  # of each network, when it is scored


class Dropout(nn.Module):
    """Its rate is a buffer, so that it can differ between networks that run as one."""

    rate: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rate", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand_like(x) >= self.rate) / (1 - self.rate) if self.training else x


class Outcome(NamedTuple):
    setting: float
    """The candidate that validation chose."""
    scores: Tensor
    """On the test rows: (seeds, outputs)."""


@dataclass
class Experiment:
    network: Callable[[], nn.Sequential]
    """It ends with the layer that gets the prior."""
    loss: Callable[[Tensor, Tensor], Tensor]
    score: Callable[[Tensor, Tensor], Tensor]
    """Of one network's predictions and the targets: a vector, higher being better."""
    data: list[Tensor]
    """Inputs and targets to draw training rows from, then test inputs and targets."""
    seeds: int
    candidates: int
    steps: int
    batch_size: int

    def describe(self) -> str:
        return (
            f"Mean ± standard deviation over {self.seeds} seeds, each with its own training rows and initial weights. "
            f"Adam takes {self.steps:,} steps of up to {self.batch_size} rows, its rate falling from {LEARNING_RATE} "
            f"on a cosine. The prior is on the last layer and is updated {UPDATES} times. Every method tries "
            f"{self.candidates} settings (None tries learning rates) on four fifths of the training rows. The best on "
            "the other fifth, averaged over seeds and shown in brackets, is then trained on all of them."
        )

    def compare(self, size: int) -> dict[str, Outcome]:
        """Each method's result from `size` training rows, validation rows included."""
        x, y, x_test, y_test = self.data
        orders = [np.random.default_rng(seed).permutation(len(x))[:size] for seed in range(self.seeds)]
        rows = torch.as_tensor(np.stack(orders), device=x.device)
        held_out, kept = rows[:, : size // 5], rows[:, size // 5 :]
        test_rows = torch.arange(len(x_test), device=x.device).expand(self.seeds, -1)
        outcomes = {}
        for method in tqdm(METHODS, f"{size:,} rows", leave=False, disable=None):
            settings = candidates(method, self.candidates)
            trial = _Networks(self, method, settings)
            trial.train(kept)
            validation = trial.scores(x, y, held_out).view(len(settings), -1).mean(1)
            best = settings[int(validation.nan_to_num(-torch.inf).argmax())]
            final = _Networks(self, method, [best])
            final.train(rows)
            outcomes[method] = Outcome(best, final.scores(x_test, y_test, test_rows).cpu())
        return outcomes


def candidates(method: str, count: int) -> list[float]:
    """The centres of `count` equal parts of a range that is the same for every data set."""
    centres = (np.arange(count) + 0.5) / count
    if method == DROPOUT:
        return (0.6 * centres).tolist()
    low, high = {NONE: (LEARNING_RATE / 5, LEARNING_RATE * 5), WEIGHT_DECAY: (1e-6, 1e-1), PRIOR: (1e-7, 1e-2)}[method]
    return (low * (high / low) ** centres).tolist()


def summary(values: Tensor, digits: int, setting: float | None = None) -> str:
    chosen = "" if setting is None else f" ({setting:.2g})"
    return f"{values.mean():.{digits}f} ± {values.std():.{digits}f}{chosen}"


class _Networks:
    """One network for each setting and seed, with their parameters stacked in that order."""

    def __init__(self, experiment: Experiment, method: str, settings: list[float]) -> None:
        self.experiment, self.method, self.settings = experiment, method, settings
        device, members = experiment.data[0].device, []
        for setting in settings:
            for seed in range(experiment.seeds):
                torch.manual_seed(seed)
                members.append(experiment.network().to(device))
                for rate in members[-1].buffers():
                    rate.fill_(setting if method == DROPOUT else 0)
        self.template = members[0]
        self.parameters, self.buffers = stack_module_state(list[nn.Module](members))
        self.each_setting = torch.tensor(settings, device=device).repeat_interleave(experiment.seeds)

    def predict(self, x: Tensor) -> Tensor:
        def one(state: tuple[dict[str, Tensor], ...], rows: Tensor) -> Tensor:
            return functional_call(self.template, state, rows)

        return vmap(one, randomness="different")((self.parameters, self.buffers), x)

    def train(self, rows_of_seed: Tensor) -> None:
        experiment, rows = self.experiment, rows_of_seed.repeat(len(self.settings), 1)
        x, y = experiment.data[:2]
        self.template.train(self.method == DROPOUT)
        weights = [tensor for name, tensor in self.parameters.items() if name.endswith("weight")]
        priors = self._priors(weights[-1]) if self.method == PRIOR else []
        optimizer = torch.optim.Adam(self.parameters.values(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, experiment.steps)
        for step in range(1, experiment.steps + 1):
            batch = rows
            if rows.shape[1] > experiment.batch_size:
                batch = rows[:, torch.randint(rows.shape[1], (experiment.batch_size,), device=rows.device)]
            losses = vmap(experiment.loss)(self.predict(x[batch]), y[batch])
            if self.method == WEIGHT_DECAY:
                losses = losses + self.each_setting * sum(weight.flatten(1).square().sum(1) for weight in weights)
            optimizer.zero_grad()
            sum((prior.penalty() for prior in priors), losses.sum()).backward()
            self._step(optimizer)
            schedule.step()
            if step % (experiment.steps // (UPDATES + 1) + 1) == 0:
                for prior in priors:
                    prior.update()

    @torch.no_grad()
    def scores(self, x: Tensor, y: Tensor, rows_of_seed: Tensor) -> Tensor:
        self.template.eval()
        rows = rows_of_seed.repeat(len(self.settings), 1)
        predictions = torch.cat([self.predict(x[some]) for some in rows.split(_ROWS_AT_ONCE, dim=1)], dim=1)
        return vmap(self.experiment.score)(predictions, y[rows])

    def _priors(self, last_layers: Tensor) -> list[MatrixNormalPrior]:
        seeds = self.experiment.seeds
        return [
            MatrixNormalPrior([last_layers[index * seeds + seed] for seed in range(seeds)], strength=strength)
            for index, strength in enumerate(self.settings)
        ]

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        """Adam has one rate for a stacked tensor, so networks that try their own get its step stretched."""
        before = [tensor.detach().clone() for tensor in self.parameters.values()] if self.method == NONE else []
        optimizer.step()
        for old, new in zip(before, self.parameters.values(), strict=False):
            stretch = self.each_setting.view(-1, *[1] * (old.ndim - 1)) / LEARNING_RATE
            new.detach().copy_(old.lerp_(new.detach(), stretch))
