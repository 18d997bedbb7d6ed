"""The classifier against scikit-learn's MLP, and on MNIST."""

import argparse
import warnings

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from aebgpu import PBPClassifier, datasets
from aebgpu.cli.metrics import classification_scores
from bench.report import Cell, Table
from bench.timing import seconds_once

MNIST = {"hidden_layer_sizes": (256, 256), "n_epochs": 20, "batch_size": 256, "same_units": True, "init_scale": 12}


def run(options: argparse.Namespace) -> list[Table]:
    models = {
        "PBPClassifier": PBPClassifier(device=options.device, random_state=0),
        "MLPClassifier": make_pipeline(StandardScaler(), MLPClassifier((50,), random_state=0)),
    }
    folds, rows = StratifiedKFold(5, shuffle=True, random_state=0), list[dict[str, Cell]]()
    for name, load in (("Digits", load_digits), ("Wine", load_wine), ("Breast cancer", load_breast_cancer)):
        for model_name, model in models.items():
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                scores = cross_validate(model, *load(return_X_y=True), cv=folds, scoring=["neg_log_loss", "accuracy"])
            rows.append(
                {
                    "Set": name,
                    "Model": model_name,
                    "Log-loss": -scores["test_neg_log_loss"].mean(),
                    "Accuracy": f"{scores['test_accuracy'].mean():.1%}",
                    "Seconds a fit": np.median(scores["fit_time"]),
                }
            )
    method = (
        "Five-fold cross-validation with 50 hidden units and default settings; the MLP gets standardised inputs. "
        "Target: a lower log-loss than the MLP's."
    )
    return [Table("scikit-learn's sets", method, rows), *([] if options.quick else [_mnist(options.device)])]


def _mnist(device: torch.device) -> Table:
    x, y, x_test, y_test = datasets.load("mnist")
    x, x_test = x.reshape(len(x), -1), x_test.reshape(len(x_test), -1)
    model = PBPClassifier(device=device, random_state=0).set_params(**MNIST | {"n_epochs": 1}).fit(x[:2000], y[:2000])
    taken = seconds_once(lambda: model.set_params(**MNIST).fit(x, y), device)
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
    settings = ", ".join(f"{name}={value}" for name, value in MNIST.items())
    method = (
        f"`PBPClassifier({settings})` on the pixels; calibration over 15 bins. The last two settings were chosen on "
        "10,000 of the training images, after the defaults fell short. Targets: 98% correct, a calibration "
        "error of at most 0.02, and 10 s on an H100."
    )
    return Table("MNIST", method, [row])
