"""`aebgpu demo`: train on real data that needs no download and no optional library."""

import argparse
import time

import torch
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import aebgpu
from aebgpu.cli.metrics import print_scores, regression_scores
from aebgpu.ops import backend, devices
from aebgpu.ops.pbp import minibatch


def run(options: argparse.Namespace) -> None:
    device = devices.resolve_device(options.device)
    X, X_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), test_size=0.2, random_state=0)
    print(f"Training on {len(y)} patients of scikit-learn's diabetes set.", flush=True)
    model = aebgpu.PBPRegressor(device=options.device, random_state=0)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        model.fit(X, y)
        seconds.append(time.perf_counter() - start)
    (scores,) = regression_scores(model.predict_distribution(X_test), y_test)
    baseline = ((y_test - y.mean()) ** 2).mean() ** 0.5
    print_scores({"progression": scores}, f"{len(y_test)} others, for whom the mean alone has RMSE {baseline:.4g}")
    print(f"Backend: {backend.choose(minibatch.OPERATION, device, torch.float32).backend} on {device}")
    print(f"Time: {seconds[1]:.2f} s a fit; {seconds[0]:.1f} s for the first, which loads or compiles the kernels")
