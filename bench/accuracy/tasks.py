"""Many related outputs and few rows: a linear map with the prior, against other regularisers."""

from argparse import Namespace

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from bench.accuracy.regularisers import PRIOR, WEIGHT_DECAY, Dropout, Experiment, summary
from bench.report import Cell, Table, Target

ROWS = 100


def synthetic(rank: int, inputs: int = 30, outputs: int = 40) -> list[Tensor]:
    """Signal and noise both have variance 1. The test targets are free of noise."""
    torch.manual_seed(0)
    truth = torch.randn(inputs, rank) @ torch.randn(rank, outputs)
    truth *= outputs**0.5 / truth.norm()
    x, x_test = torch.randn(10_000, inputs), torch.randn(2_000, inputs)
    return [x, x @ truth + torch.randn(len(x), outputs), x_test, x_test @ truth]


def digit_halves() -> list[Tensor]:
    """The lower halves of 8 × 8 digits from their upper halves, in units of the pixels' overall deviation."""
    pixels = torch.tensor(load_digits().data, dtype=torch.float32)
    known, test = pixels[:1_200], pixels[1_200:]
    centre = known.mean(0)
    return [half for part in (known, test) for half in ((part - centre) / (known - centre).std()).chunk(2, dim=1)]


def run(options: Namespace) -> list[Table]:
    problems = {
        "Synthetic, rank 3": synthetic(3),
        "Synthetic, rank 10": synthetic(10),
        "Synthetic, rank 30 (full)": synthetic(30),
        "Digit halves": digit_halves(),
    }
    rows: list[dict[str, Cell]] = []
    ratios = {}
    for name, data in problems.items():
        experiment = _linear_experiment([part.to(options.device) for part in data], seeds=5 if options.quick else 10)
        outcomes = experiment.compare(ROWS)
        errors = {method: summary(-scores, 3, setting) for method, (setting, scores) in outcomes.items()}
        ratios[name] = float(outcomes[PRIOR].scores.mean() / outcomes[WEIGHT_DECAY].scores.mean())
        rows.append({"Problem": name, **errors, "Prior / weight decay": ratios[name]})
    method = (
        f"Mean squared test error of a linear map fitted to {ROWS} rows. The synthetic maps take 30 inputs to 40 "
        "outputs, with signal and noise of variance 1, and are scored against the noiseless targets. Digit halves "
        "predicts the lower 32 pixels of the UCI optical digits (Alpaydin and Kaynak), as scikit-learn ships them, "
        f"from the upper 32. {experiment.describe()}"
    )
    target = Target("The prior's error over weight decay's, at rank 3", ratios["Synthetic, rank 3"], most=0.5)
    return [Table("Related outputs", method, rows, targets=[target])]


def _linear_experiment(data: list[Tensor], seeds: int) -> Experiment:
    return Experiment(
        network=lambda: nn.Sequential(Dropout(), nn.Linear(data[0].shape[1], data[1].shape[1])),
        loss=nn.functional.mse_loss,
        score=lambda predictions, targets: -(predictions - targets).square().mean().view(1),
        data=data,
        seeds=seeds,
        candidates=10,
        steps=600,
        batch_size=ROWS,
    )
