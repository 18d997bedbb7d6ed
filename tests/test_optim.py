import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from torch.nn import Sequential
from torch.testing import assert_close

from aebgpu import nn, optim
from aebgpu.ops.pbp import adf
from aebgpu.optim import rows
from tests.nn import two_ranks
from tests.nn.checks import scrambled, seeded  # noqa: F401


def step(optimizer, log_z):
    optimizer.zero_grad()
    (-log_z.sum()).backward()
    optimizer.step()


def setup(net=None, n_outputs=1):
    net, likelihood = net or Sequential(nn.LinearReLU(3, 4), nn.Linear(4, 1)), nn.GaussianLikelihood(n_outputs)
    return net, likelihood, optim.ADF(net, likelihood)


def state(*modules):
    return copy.deepcopy([module.state_dict() for module in modules])


@pytest.mark.parametrize("name", ["pbp-13-50-1", "pbp-6-12-9-8-1"])
def test_batches_of_one_row_are_the_exact_sweep(name):
    saved = {key: torch.from_numpy(a) for key, a in np.load(Path(__file__).parent / f"reference/{name}.npz").items()}
    widths = [int(width) for width in name.split("-")[1:]]
    kinds = [nn.LinearReLU] * (len(widths) - 2) + [nn.Linear]
    net = Sequential(*(kind(*widths[k : k + 2], dtype=torch.float64) for k, kind in enumerate(kinds)))

    def layer_state(stage, k):
        mean, var = saved[f"{stage}_mean_{k}"] / (widths[k] + 1) ** 0.5, saved[f"{stage}_var_{k}"] / (widths[k] + 1)
        parts, stored = {"weight": slice(-1), "bias": -1}, {"": mean, "_log_var": var.log()}
        return {name + end: t[:, part] for name, part in parts.items() for end, t in stored.items()}

    for k, layer in enumerate(net):
        layer.load_state_dict(layer_state("initial", k))
    likelihood = nn.GaussianLikelihood(dtype=torch.float64)
    optimizer = optim.ADF(net, likelihood)
    for x, y in zip(saved["x"].split(1), saved["y"].split(1), strict=True):
        step(optimizer, likelihood(net(x), y))
    for k, layer in enumerate(net):
        assert_close(dict(layer.state_dict()), layer_state("swept", k), rtol=1e-9, atol=1e-11)
    assert_close(torch.cat([likelihood.a, likelihood.b]), saved["swept_noise_gamma"], rtol=1e-9, atol=0)


def batch_rule(net, likelihood, x, y):
    """The minibatch rule from one backward pass for each row."""
    means, log_vars = zip(*(pair for m in net if isinstance(m, nn.MomentLayer) for pair in m.posteriors()), strict=True)
    flat = torch.nn.utils.parameters_to_vector
    out = net(x)
    log_z, var = likelihood(out, y), flat(log_vars).exp()
    g, h = (
        torch.stack([flat(torch.autograd.grad(one, leaves, retain_graph=True)) for one in log_z])
        for leaves in (means, log_vars)
    )
    slope, curvature = g.sum(0), (g.square() - 2 * h / var).sum(0)
    along = g @ adf.batch_step(var, slope, curvature)
    *deltas, d_log_noise = torch.autograd.grad(log_z.sum(), [*out, likelihood.log_noise_var])
    stiffness = adf.stiffness(*(t.flatten(1) for t in (out.var, *deltas)))
    share = adf.damping(along.sum(), (stiffness * along.square()).sum())
    noise = adf.absorb_log_noise(likelihood.a, likelihood.b, y.numel() / len(likelihood.a), d_log_noise)
    return share, [*adf.absorb_batch(flat(means), var, slope, curvature, share), *noise], (means, log_vars)


@pytest.mark.parametrize(
    ("make", "row"),
    [
        (lambda: [nn.LinearReLU(3, 9), nn.Linear(9, 4, bias=False), nn.ReLU(), nn.Linear(4, 2)], (3,)),
        (lambda: [nn.LinearReLU(3, 5), nn.Linear(5, 2)], (2, 4, 3)),
        (
            lambda: [
                nn.Conv2d(1, 4, (2, 3), padding=1, padding_mode="circular"), nn.ReLU(),
                nn.Conv2d(4, 2, (3, 2), stride=2, groups=2, bias=False), nn.Flatten(), nn.Linear(8, 2),
            ],
            (1, 4, 4),
        ),
    ],
)  # fmt: skip
def test_a_batch_follows_the_rule_with_each_rows_own_gradient(monkeypatch, make, row):
    monkeypatch.setattr(rows, "_CHUNK", 200)
    net, likelihood = scrambled(Sequential(*make()).double()), nn.GaussianLikelihood(2, noise_var=0.1).double()
    x = torch.randn(24, *row, dtype=torch.float64)
    y = net(x).mean.detach() + 0.5
    share, expected, (means, log_vars) = batch_rule(net, likelihood, x, y)
    step(optim.ADF(net, likelihood), likelihood(net(x), y))
    flat = torch.nn.utils.parameters_to_vector
    assert 0 < share < 1
    assert_close([flat(means), flat(log_vars).exp(), likelihood.a, likelihood.b], expected)


def test_the_kernels_take_the_same_step(use_backend):
    net, x, y, results = scrambled(setup()[0]), torch.randn(9, 3), torch.randn(9), []
    for name in ("torch", "triton"):
        device = use_backend(name)
        trained, likelihood = copy.deepcopy(net).to(device), nn.GaussianLikelihood(device=device)
        step(optim.ADF(trained, likelihood), likelihood(trained(x.to(device)), y.to(device)))
        results.append(state(trained, likelihood))
    assert_close(*results, check_device=False)


def test_two_ranks_equal_one_process_with_all_the_rows(tmp_path):
    command = [sys.executable, "-m", two_ranks.__name__, str(tmp_path)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1], timeout=120)
    expected = two_ranks.train(lambda net: net, slice(None))
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def test_whole_batches_of_correlated_inputs_do_not_diverge():
    x = torch.randn(1000, 1) + 0.01 * torch.randn(1000, 20)
    y = x[:, 0].abs()
    net, likelihood, optimizer = setup(Sequential(nn.LinearReLU(20, 30), nn.Linear(30, 1)))
    errors = []
    for _ in range(40):
        out = net(x)
        errors.append((out.mean[:, 0] - y).square().mean().item())
        step(optimizer, likelihood(out, y))
    assert max(errors) == errors[0]
    assert errors[-1] < y.var() / 2


def test_a_log_z_of_the_users_own():
    x, net = torch.randn(200, 2), Sequential(nn.LinearReLU(2, 10), nn.Linear(10, 1))
    sign, optimizer = x.sum(1, keepdim=True).sign(), optim.ADF(net)
    for batch in torch.arange(200).split(10):
        mean, var = net(x[batch])
        step(optimizer, torch.special.log_ndtr(sign[batch] * mean / (1 + var).sqrt()))
    assert (net(x).mean.sign() == sign).float().mean() > 0.9


@pytest.mark.parametrize(("method", "batch_size", "epochs"), [("ADF", 32, 10), ("ADF", 256, 20), ("Adam", 32, 10)])
def test_a_converted_network_learns_real_data(method, batch_size, epochs):
    x, y = (torch.tensor((a - a.mean(0)) / a.std(0), dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    net = nn.convert(Sequential(torch.nn.Linear(10, 50), torch.nn.ReLU(), torch.nn.Linear(50, 1)))
    likelihood = nn.GaussianLikelihood()
    adam = torch.optim.Adam([*net.parameters(), *likelihood.parameters()], lr=0.02)
    optimizer = optim.ADF(net, likelihood) if method == "ADF" else adam
    for batch in torch.arange(352).split(batch_size) * epochs:
        if method == "ADF":
            step(optimizer, likelihood(net(x[batch]), y[batch]))
        else:
            step(optimizer, likelihood.expected_log_prob(net(x[batch]), y[batch]).mean() - nn.kl_divergence(net) / 352)
    prediction = likelihood.predictive(net(x[352:]))
    error = prediction.mean[:, 0] - y[352:]
    assert error.square().mean() < 0.6 * y[352:].var()
    assert 0.5 < (error.square() / prediction.var[:, 0]).mean() < 1.5


@pytest.mark.parametrize("count", [1, 5])
def test_an_outlier_counts_as_if_at_the_limit_but_keeps_its_density(count):
    original, x, results = setup()[0], torch.randn(count, 3), []
    for size in (1e3, 1e6):
        net, likelihood, optimizer = setup(copy.deepcopy(original))
        log_z = likelihood(net(x), torch.full((count,), size))
        with torch.no_grad():
            assert_close(log_z, likelihood(net(x), torch.full((count,), size)))
        step(optimizer, log_z)
        results.append(state(net, likelihood))
    assert_close(*results)
    assert optimizer.skipped_weights > 0 or count > 1


def test_frozen_parts_and_empty_batches_change_nothing():
    net, likelihood, optimizer = setup()
    before = state(net[0], net[1], likelihood)
    optimizer.step()
    step(optimizer, likelihood(net(torch.ones(0, 3)), torch.ones(0)))
    assert_close(state(net[0], net[1], likelihood), before)
    for frozen in (net[1], likelihood):
        frozen.requires_grad_(False)
    step(optimizer, likelihood(net(torch.ones(4, 3)), torch.ones(4)))
    assert_close(state(net[1], likelihood), before[1:])
    assert not torch.equal(net[0].weight, before[0]["weight"])


def test_a_copy_trains_its_own_network_and_a_closure_works():
    first = setup()
    results = []
    for net, likelihood, optimizer in (copy.deepcopy(first), first):
        optimizer.step(lambda f=likelihood, n=net: (-f(n(torch.ones(3)), torch.ones(1)).sum()).backward())
        results.append(state(net, likelihood))
    assert_close(*results)
    assert likelihood.a != 6


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("spoiled", ["x", "y", "grad"])
def test_non_finite_gradients_skip_the_step(spoiled, count):
    net, likelihood, optimizer = setup()
    before, x, y = state(net, likelihood), torch.ones(count, 3), torch.ones(count)
    {"x": x, "y": y, "grad": torch.ones(1)}[spoiled][0] = torch.inf
    (-likelihood(net(x), y).sum()).backward()
    if spoiled == "grad":
        net[0].bias_log_var.grad[0] = torch.nan
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step()
    assert_close(state(net, likelihood), before, rtol=0, atol=0)
    step(optimizer, likelihood(net(torch.ones(2, 3)), torch.ones(2)))
    assert optimizer.skipped_steps == 1
    assert likelihood.a == 7


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda net, f, x: -f(net[1](net[0](net[0](x))), x).sum(), r"\['0'\] ran more than once"),
        (lambda net, f, x: -f(net(x), x).mean(), r"-log_z\.sum\(\)"),
        (lambda net, f, x: 100 * nn.kl_divergence(net) - f(net(x), x).sum(), "outside its layer"),
        (lambda net, f, x: -f(net(x), x + net[0].weight.sum() * 50).sum(), "outside its layer"),
        (lambda net, f, x: -f(net[0](x[:2]) * 0 + 1, x[:2]).sum() + net[1](x).mean.sum(), "same rows"),
        (lambda net, _f, _x: nn.kl_divergence(net), "no rows"),
    ],
)
def test_refuses_a_loss_whose_rows_it_cannot_tell_apart(loss, message):
    net, likelihood, optimizer = setup(scrambled(Sequential(nn.LinearReLU(3, 3), nn.Linear(3, 3))))
    before = state(net, likelihood)
    loss(net, likelihood, torch.randn(4, 3)).backward()
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_close(state(net, likelihood), before, rtol=0, atol=0)


def test_refuses_what_it_cannot_train():
    tied = Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    for net, message in [
        (tied, "share a weight"),
        (torch.nn.Linear(2, 2), "no moment layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            optim.ADF(net)
    with pytest.raises(TypeError, match=r"ADF\(net\)"):
        optim.ADF(tied.parameters())


def test_rows_of_an_embedding_count_repeated_tokens_together():
    net = scrambled(Sequential(nn.Embedding(4, 3, padding_idx=0), nn.Conv1d(5, 2, 2), nn.Sum(2), nn.Linear(2, 2)))
    net = net.double()
    likelihood = nn.GaussianLikelihood(2, noise_var=0.1).double()
    x = torch.randint(4, (12, 5))
    y = net(x).mean.detach() + 0.5
    _, expected, (means, log_vars) = batch_rule(net, likelihood, x, y)
    step(optim.ADF(net, likelihood), likelihood(net(x), y))
    flat = torch.nn.utils.parameters_to_vector
    assert_close([flat(means), flat(log_vars).exp(), likelihood.a, likelihood.b], expected)


def test_a_frozen_bias_stays_while_its_weight_learns():
    net, likelihood, optimizer = setup()
    before = copy.deepcopy(net[1])
    net[1].bias.requires_grad_(False)
    net[1].bias_log_var.requires_grad_(False)
    step(optimizer, likelihood(net(torch.randn(4, 3)), torch.ones(4)))
    assert_close((net[1].bias, net[1].bias_log_var), (before.bias, before.bias_log_var), rtol=0, atol=0)
    assert not torch.equal(net[1].weight, before.weight)


def test_forgetting_moves_precisions_back_by_the_rows_since_the_last_time():
    net, likelihood, optimizer = setup()
    step(optimizer, likelihood(net(torch.randn(100, 3)), torch.randn(100)))
    learnt, noise = copy.deepcopy([net[0], likelihood])
    for _ in range(2):  # the second time there are no rows
        optimizer.forget()
        assert_close(1 / net[0].weight_var - 4 / 1.2, 0.8 * (1 / learnt.weight_var - 4 / 1.2))
        assert_close((net[0].weight, likelihood.state_dict()), (learnt.weight, noise.state_dict()))
    with pytest.raises(ValueError, match="retention"):
        optimizer.forget(0)


@pytest.mark.parametrize("seed", range(3))
def test_with_forgetting_long_training_stays_calibrated(seed):
    torch.manual_seed(seed)
    x = torch.randn(2128, 3)
    y = x[:, 0].abs() - x[:, 1] + 0.3 * torch.randn(2128)
    net, likelihood, optimizer = setup(Sequential(nn.LinearReLU(3, 30), nn.Linear(30, 1)))
    for _ in range(200):
        optimizer.forget()
        for batch in torch.randperm(128).split(32):
            step(optimizer, likelihood(net(x[batch]), y[batch]))
    out = net(x[128:])[:, 0]
    assert 0.85 < ((out.mean - y[128:]).abs() < 1.645 * likelihood.predictive(out).std).float().mean() < 0.96
    assert out.var.mean() > 0.05 * likelihood.noise_var
