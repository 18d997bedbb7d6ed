import numpy as np
import pytest

from bench.accuracy import rival_methods, rival_networks


@pytest.mark.parametrize("name", [name for name in rival_methods.RIVALS if name not in ("BP 2", "BP 3")])
def test_rival_approaches_the_known_noise_in_the_targets_units(monkeypatch, name):
    monkeypatch.setattr(rival_networks, "STEPS", 400)
    monkeypatch.setattr(rival_methods, "GP_STEPS", 40)
    generator = np.random.default_rng(0)
    X = generator.uniform(-1, 1, (900, 2))
    y = 1000 + 30 * X[:, 0] + generator.normal(0, 10, len(X))
    rmse, log_likelihood = rival_methods.RIVALS[name](X[:600], y[:600], X[600:], y[600:], 16, 0)
    assert rmse == pytest.approx(10, rel=0.15)
    assert log_likelihood == pytest.approx(-np.log(10 * np.sqrt(2 * np.pi * np.e)), abs=0.2)
