"""A likelihood that the package does not have needs only its definition and one function in each GPU language."""

import functools

import pytest
import torch

from aebgpu.kernels.cuda import runtime
from aebgpu.kernels.stack import LikelihoodKind, Shape
from aebgpu.ops.pbp import likelihoods, minibatch, sweep
from tests.networks import assert_same_state, batches, check_predictions, problem

triton = pytest.importorskip("triton")
tl = triton.language

SHAPE = Shape((5, 20, 1), LikelihoodKind("test_poisson"))
UNKNOWN = Shape((5, 20, 1), LikelihoodKind("weibull"))
COUNTS = [12, 9]

CUDA_SOURCE = """
namespace likelihoods {
__device__ auto test_poisson(Row row) {
    return [=](int k) {
        const float rate = expf(row.output(k).mean), damping = 1 / (1 + row.output(k).var * rate);
        return Evidence{(row.targets[k] - rate) * damping, rate * damping};
    };
}
}
"""


def definition(y, mean, var, _noise):
    """One Newton step on the logarithm of the rate."""
    rate = mean.exp()
    return (y - rate) / (1 + var * rate), rate / (1 + var * rate), y[:, :0]


@triton.jit
def in_triton(y, mean, var, noise, outputs):
    rate = tl.exp(mean)
    return (y - rate) / (1 + var * rate), rate / (1 + var * rate), tl.zeros_like(rate)


def swept(operation, shape, **options):
    stack, visits = problem(shape, COUNTS, **options)
    operation(stack, visits, 0, torch.tensor(COUNTS), torch.zeros(2, dtype=torch.int64, device=stack.mean.device))
    return stack


def stepped(operation, shape, **options):
    stack, visits = problem(shape, COUNTS, **options)
    operation(stack, visits, 0, batches([[0, count] for count in COUNTS]), None)
    return stack


def with_source(read, file):
    return read(file) + (CUDA_SOURCE if file == "likelihoods.cuh" else "")


@pytest.mark.parametrize(("backend", "train"), [("cuda", swept), ("triton", stepped)])
def test_poisson(use_backend, poisoned_memory, monkeypatch, backend, train):
    monkeypatch.setitem(likelihoods.LIKELIHOODS, "test_poisson", definition)
    monkeypatch.setattr(runtime, "read", functools.partial(with_source, runtime.read))
    monkeypatch.setattr("aebgpu.kernels.triton.likelihoods.test_poisson", in_triton, raising=False)
    operation = sweep.sweep if backend == "cuda" else minibatch.minibatch
    stack = train(operation, SHAPE, device=use_backend(backend))
    assert_same_state(stack, train(operation, SHAPE, dtype=torch.float64), 1e-5)
    assert (stack.mean.cpu() - problem(SHAPE, COUNTS)[0].mean).norm() > 0.3


def test_an_unknown_kind_is_refused_with_the_file_to_add_it_to(use_backend):
    device = use_backend("cuda", "triton")
    with pytest.raises(NotImplementedError, match=r"'weibull'.*kernels/cuda/likelihoods.cuh"):
        swept(sweep.sweep, UNKNOWN, device=device)
    with pytest.raises(NotImplementedError, match=r"'weibull'.*kernels/triton/likelihoods.py"):
        stepped(minibatch.minibatch, UNKNOWN, device=device)
    check_predictions(UNKNOWN, COUNTS, device)
