"""A likelihood that the package does not have: its class, its definition, its kernel function and an estimator."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from aebgpu import fit_many, load
from aebgpu.kernels.cpu import likelihoods as kernels
from aebgpu.kernels.stack import LikelihoodKind
from aebgpu.ops.pbp import likelihoods as definitions
from aebgpu.pbp.estimators.base import Call, PBPEstimator, Targets
from aebgpu.pbp.inputs.arrays import CPU
from aebgpu.pbp.likelihoods.base import Likelihood, collect
from tests.kernels.cpu import test_networks as on_the_cpu

SMALL = {"hidden_layer_sizes": 20, "n_epochs": 10, "n_estimators": 3, "random_state": 0}


@dataclasses.dataclass(frozen=True, eq=False)
class Poisson(Likelihood):
    """The one output is the logarithm of the rate."""

    name = "poisson"
    kind = LikelihoodKind("poisson")
    outputs = 1

    def as_outputs(self, targets):
        return (targets + 0.5).log()

    def loss(self, outputs, targets, shares):
        log_rate = outputs.mean + outputs.var / 2
        return (shares * (log_rate.exp() - targets * log_rate)[..., 0]).sum(1)

    def distribution(self, forward, rows, form):
        def rate(outputs):
            mean, var = self.moments(outputs)
            return [(mean + var / 2).exp()[:, 0]]

        return stats.poisson(form.give(collect(forward, rows, rate, CPU)[0]))

    def draws(self, outputs, own, doubt):
        return (outputs.mean.mean(0) + own + doubt).exp()[..., 0]


class PoissonRegressor(PBPEstimator):
    def partial_fit(self, X, y):
        return self._train(Call(X, y, streaming=True))

    def _targets(self, call, earlier, ranks):
        return Targets(np.asarray(call.y, float)[:, None], earlier or Poisson())


@pytest.fixture(scope="module", autouse=True)
def _kernel_and_definition():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(definitions.LIKELIHOODS, "poisson", on_the_cpu.poisson_definition)
        patch.setattr(kernels, "LIKELIHOODS", dict(kernels.LIKELIHOODS))
        kernels.likelihood(on_the_cpu.poisson)
        yield


@pytest.fixture
def counts(table):
    """`counts(rows)` gives a frame, counts, and their true rates."""

    def draw(rows, seed=0):
        X, _ = table(rows, seed)
        X = X[["size", "city", "shop", "new"]]
        rate = np.exp(0.5 + 0.6 * X["size"].fillna(0) + 0.8 * (X.city == "Lima") - 0.5 * X.new).to_numpy()
        return X, np.random.default_rng(seed).poisson(rate), rate

    return draw


@pytest.mark.parametrize("how", ["fit", "batches", "stream"])
def test_it_comes_near_the_true_rates(counts, how):
    X, y, _ = counts(3000)
    model = PoissonRegressor(batch_size=64 if how == "batches" else "auto", **SMALL)
    if how == "stream":
        for rows in np.split(np.arange(3000), 30):
            model.partial_fit(X.iloc[rows], y[rows])
    else:
        model.fit(X, y)
    X, y, rate = counts(2000, seed=1)
    constant, found, best = (
        d.logpmf(y).mean() for d in (stats.poisson(y.mean()), model.predict_distribution(X), stats.poisson(rate))
    )
    assert best - found < 0.1 * (best - constant)


def test_functions_are_rates(counts):
    X, y, _ = counts(500)
    model = PoissonRegressor(**SMALL).fit(X, y)
    rates = model.sample_functions(4000, random_state=0)(X[:20])
    assert rates.shape == (4000, 20)
    assert (rates > 0).all()
    errors = (rates.mean(0) - model.predict_distribution(X[:20]).mean()) / stats.sem(rates)
    assert np.abs(errors).max() < 4


def test_it_is_saved_and_goes_on(counts, tmp_path, monkeypatch):
    X, y, _ = counts(200)
    (model,) = fit_many(PoissonRegressor(n_epochs=2, random_state=0), (X, y))
    model.save(tmp_path / "model")
    twin = load(tmp_path / "model")
    assert type(twin) is PoissonRegressor
    np.testing.assert_array_equal(*(each.partial_fit(X, y).predict_distribution(X).mean() for each in (twin, model)))
    for classes, name in [(PBPEstimator.by_name, "PoissonRegressor"), (Likelihood.by_name, "poisson")]:
        monkeypatch.delitem(classes, name)
        with pytest.raises(ImportError, match=f"needs '{name}'. Import the module"):
            load(tmp_path / "model")


def test_its_definition_alone_gives_the_same_model(counts, use_backend):
    X, y, _ = counts(40)
    model = PoissonRegressor(5, n_epochs=2, n_estimators=2, random_state=0, device="cpu")
    expected = model.fit(X, y).predict_distribution(X).mean()
    use_backend("torch")
    np.testing.assert_allclose(model.fit(X, y).predict_distribution(X).mean(), expected, rtol=1e-3)
