"""The prior in a training loop."""

import copy
import gc
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

from aebgpu import MatrixNormalPrior

SETTINGS = {"strength": 1e-2, "bounds": (0.2, 5)}


def network(width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


def loss_of(model, part=slice(None)):
    x = torch.linspace(-9, 9, 32).sin().view(8, 4)[part]
    return (model(x) - x[:, :3]).square().mean()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **options)


def plain_step(model, optimizer):
    loss_of(model).backward()
    optimizer.step()


def by_hand(model, steps=5):
    prior, optimizer = MatrixNormalPrior(model, **SETTINGS), sgd(model)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (loss_of(model) + prior.penalty()).backward()
        optimizer.step()
        if step % 2 == 0:
            prior.update()
    return model.state_dict(), dict(prior.named_buffers())


def attached(model, step=plain_step, steps=5, prior=None, **options):
    prior, optimizer = prior or MatrixNormalPrior(model, **SETTINGS), sgd(model, **options)
    prior.attach(optimizer, update_every=2)
    for _ in range(steps):
        optimizer.zero_grad()
        step(model, optimizer)
    return model.state_dict(), dict(prior.named_buffers())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def accumulating_step(model, optimizer):
    for half in (slice(4), slice(4, 8)):
        (loss_of(model, half) / 2).backward()
    optimizer.step()


def scaled_step(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model)).backward()
    scaler.step(optimizer)


def closure_step(model, optimizer):
    optimizer.step(closure=lambda: (optimizer.zero_grad(), loss_of(model).backward())[0])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("step", [plain_step, accumulating_step, scaled_step, closure_step])
def test_attach_equals_the_loop_by_hand(step, fused):
    assert_same(attached(network(), step, fused=fused), by_hand(network()))


def test_a_subclass_that_calls_its_parents_step_gets_the_penalty_once():
    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    expected, model = by_hand(network()), network()
    prior, optimizer = MatrixNormalPrior(model, **SETTINGS), Subclass(model.parameters(), lr=0.1)
    prior.attach(optimizer, update_every=2)
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
    for _ in range(5):
        optimizer.zero_grad()
        plain_step(model, optimizer)
        schedule.step()
    assert_same((model.state_dict(), dict(prior.named_buffers())), expected)


def test_a_line_search_sees_the_penalty():
    model = network()
    prior, optimizer = MatrixNormalPrior(model, **SETTINGS), torch.optim.LBFGS(model.parameters())
    prior.attach(optimizer)
    expected = loss_of(model) + prior.penalty()

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        return loss.detach()

    torch.testing.assert_close(optimizer.step(closure), expected)
    assert loss_of(model) + prior.penalty() < expected / 2


def test_tied_frozen_and_parametrized_weights():
    def tangled():
        first, _, last = network(width=4)
        twin, frozen = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        twin.weight = first.weight
        return nn.Sequential(first, twin, frozen, nn.utils.parametrizations.weight_norm(last))

    model = tangled()
    assert MatrixNormalPrior(model).names == ["0", "2", "3"]
    assert_same(attached(model), by_hand(tangled()))
    assert torch.equal(model[2].weight, tangled()[2].weight)


def test_attach_once_and_remove():
    model = network()
    prior, optimizer = MatrixNormalPrior(model), sgd(model)
    attachment = prior.attach(optimizer)
    with pytest.raises(ValueError, match="already"):
        prior.attach(optimizer)
    with pytest.raises(ValueError, match="none of the prior's weights"):
        prior.attach(sgd(network()))
    with pytest.raises(ValueError, match="update_every"):
        prior.attach(optimizer, update_every=0)
    attachment.remove()
    optimizer.step()
    assert model[0].weight.grad is None


@pytest.mark.parametrize("how", ["state_dict", "pickle", "deepcopy"])
def test_training_resumes_where_it_stopped(how):
    model = network()
    prior = MatrixNormalPrior(model, **SETTINGS)
    attached(model, steps=3, prior=prior)
    if how == "state_dict":
        saved, prior = safetensors.torch.save(prior.state_dict()), MatrixNormalPrior(model, **SETTINGS)
        prior.load_state_dict(safetensors.torch.load(saved))
    else:
        model, prior = (
            copy.deepcopy((model, prior)) if how == "deepcopy" else pickle.loads(pickle.dumps((model, prior)))
        )
    assert_same(attached(model, steps=2, prior=prior), by_hand(network()))


def test_a_cast_keeps_float64_and_a_move_is_followed():
    model = network()
    model.add_module("prior", prior := MatrixNormalPrior(model))
    prior.update()
    before = copy.deepcopy(prior.state_dict())
    model.half().load_state_dict(model.state_dict())
    torch.testing.assert_close(prior.state_dict(), before, rtol=0, atol=0)
    assert not list(prior.parameters())
    prior.penalty().backward()
    assert model[0].weight.grad.dtype == torch.float16
    model[:3].to("meta")
    assert prior.penalty().is_meta


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_compiles_to_one_graph_that_sees_updates(use_backend, name):
    model = network().to(use_backend(name))
    prior, weights = MatrixNormalPrior(model), [model[0].weight, model[2].weight]
    compiled = torch.compile(lambda: 2 * prior.penalty(), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        values = compiled(), 2 * prior.penalty()
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*(torch.autograd.grad(value, weights) for value in values))
        prior.update()


def train_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

    def step(model, optimizer):
        loss_of(model, slice(4 * rank, 4 * rank + 4)).backward()
        optimizer.step()

    model = nn.parallel.DistributedDataParallel(network())
    _, precisions = attached(model, step)
    torch.save((model.module.state_dict(), precisions), folder / f"{rank}.pt")
    del model  # if it outlives the group, it joins gloo's threads while they wait for the GIL
    gc.collect()
    torch.distributed.destroy_process_group()


@pytest.mark.exhaustive
def test_distributed_ranks_stay_identical(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert_same(first, by_hand(network()))


@pytest.mark.gpu
def test_a_cuda_graph_sees_updates():
    model = network().cuda().requires_grad_(False)
    prior, graph = MatrixNormalPrior(model), torch.cuda.CUDAGraph()
    prior.penalty()
    with torch.cuda.graph(graph):
        captured = prior.penalty()
    prior.update()
    graph.replay()
    assert captured == prior.penalty()
