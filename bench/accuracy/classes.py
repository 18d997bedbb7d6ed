"""The classifier on MNIST's pixels."""

import argparse

import numpy as np

from aebgpu import PBPClassifier, datasets
from aebgpu.cli.metrics import classification_scores
from bench.report import Cell, Table, Target
from bench.timing import seconds_once

SETTINGS = {"hidden_layer_sizes": (256, 256), "n_epochs": 20, "batch_size": 256, "same_units": True, "init_scale": 12}


def run(options: argparse.Namespace) -> list[Table]:
    device = options.device
    chosen = SETTINGS | {"n_epochs": 1, "n_estimators": 1} if options.quick else SETTINGS
    x, y, x_test, y_test = datasets.load("mnist")
    x, x_test = x.reshape(len(x), -1), x_test.reshape(len(x_test), -1)
    model = PBPClassifier(device=device, random_state=0).set_params(**chosen | {"n_epochs": 1}).fit(x[:2000], y[:2000])
    taken = seconds_once(lambda: model.set_params(**chosen).fit(x, y), device)
    probabilities = model.predict_proba(x_test)
    confidence, right = probabilities.max(1), probabilities.argmax(1) == y_test
    calibration = np.abs(np.bincount((confidence * 15).astype(int).clip(max=14), confidence - right)).sum() / len(right)
    scores = classification_scores(probabilities, y_test)
    row: dict[str, Cell] = {
        "Accuracy": f"{scores['accuracy']:.2%}",
        "Log-loss": scores["log_loss"],
        "Expected calibration error": calibration,
        "Seconds": taken,
    }
    settings = ", ".join(f"{name}={value}" for name, value in chosen.items())
    method = (
        f"`PBPClassifier({settings})` on the pixels; calibration over 15 bins. `same_units` and `init_scale` were "
        "chosen on 10,000 of the training images."
    )
    targets = [Target("Accuracy", scores["accuracy"], least=0.98), Target("Calibration error", calibration, most=0.02)]
    if device.type == "cuda":
        targets.append(Target("Seconds on an H100", taken, most=10))
    return [Table("MNIST", method, [row], targets=targets)]
