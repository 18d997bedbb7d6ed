"""A trained MNIST network gets uncertainty in one epoch, with three digits held out as unfamiliar."""

from argparse import Namespace

import pandas as pd
import torch
from torch.nn import Linear, ReLU, Sequential

from aebgpu import datasets
from bench.accuracy import posthoc
from bench.report import Table, Target

FAMILIAR = 7
METHODS = posthoc.RIVALS | {"ADF, the last layer": posthoc.adf(only=["4"]), "ADF, every layer": posthoc.adf()}


def run(options: Namespace) -> list[Table]:
    images, labels, test_images, test_labels = (torch.tensor(a, device=options.device) for a in datasets.load("mnist"))
    x = images[labels < FAMILIAR].flatten(1) / 255
    y = labels[labels < FAMILIAR].long()
    x_test = test_images.flatten(1) / 255
    is_familiar = test_labels < FAMILIAR
    test = x_test[is_familiar], test_labels[is_familiar].long(), x_test[~is_familiar]

    seeds = 2 if options.quick else 10
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in METHODS}
    for seed in range(seeds):
        torch.manual_seed(seed)
        training, held_out = torch.randperm(len(x)).tensor_split([-len(x) // 10])
        data = posthoc.Data(x[training], y[training], x[held_out], y[held_out], batch_size=128)
        model = Sequential(Linear(784, 100), ReLU(), Linear(100, 100), ReLU(), Linear(100, FAMILIAR)).to(options.device)
        posthoc.train_by_adam(model, data, epochs=10, rate=1e-3)
        for name, method in METHODS.items():
            runs[name].append(posthoc.score(method, model.eval(), data, *test))
    description = (
        "A 784-100-100-7 ReLU network is trained by Adam for 10 epochs on nine tenths of the digits 0 to 6. The rivals "
        "are tuned on the other tenth. ADF takes one epoch of the training rows, with the defaults. The scores are on "
        f"the test images, where 7, 8 and 9 are unfamiliar: mean ± standard error over {seeds} seeds."
    )
    rows = [posthoc.summary(*run) for run in runs.items()]
    return [Table("Uncertainty for a trained MNIST network", description, rows, targets=_targets(runs))]


def _targets(runs: dict[str, list[dict[str, float]]]) -> list[Target]:
    means = pd.DataFrame({name: pd.DataFrame(scores).mean() for name, scores in runs.items()}).T
    ours = means[means.index.str.startswith("ADF")]
    rivals = means[means.index.str.startswith(("Temperature", "laplace"))]
    loss = "Log-loss"
    detection = "AUROC, unfamiliar"
    correct = "Correct, %"
    return [
        Target(f"{loss}, against the better rival's", ours[loss].to_dict(), most=rivals[loss].min()),
        Target(f"{detection}, against the better rival's", ours[detection].to_dict(), least=rivals[detection].max()),
        Target(f"{correct}, against the plain network's", ours[correct].to_dict(), least=means[correct].iloc[0]),
    ]
