"""Random stacks and rows for the tests of the PBP operations."""

import torch
from hypothesis import strategies as st

from aebgpu.kernels.stack import (
    GAUSSIAN,
    HETEROSCEDASTIC,
    KINDS,
    PROBIT,
    SOFTMAX,
    Batches,
    Rows,
    Shape,
    Stack,
    Visits,
)
from aebgpu.ops.pbp import predict

ODD_SHAPES = [
    Shape((5, 7, 1), GAUSSIAN),
    Shape((33, 16, 19, 3), GAUSSIAN),
    Shape((15, 31, 4), HETEROSCEDASTIC),
    Shape((1, 3, 1, 2, 1), PROBIT),
    Shape((16, 47, 17, 5), SOFTMAX),
]


def name(shape):
    return f"{'-'.join(map(str, shape.sizes))}-{shape.likelihood.name}"


@st.composite
def shapes(draw):
    likelihood = draw(st.sampled_from(KINDS))
    some = draw(st.integers(1, 9))
    outputs = {PROBIT: 1, HETEROSCEDASTIC: 2 * some, SOFTMAX: some + 2}
    sizes = draw(st.lists(st.integers(1, 40), min_size=2, max_size=4))
    return Shape((*sizes, outputs.get(likelihood, some)), likelihood)


def problem(shape, counts, device="cpu", dtype=torch.float32, outlier=0.0, seed=0):
    """One network for each count. Every second one has weights on its rows, and all go round the end of them."""
    generator = torch.Generator().manual_seed(seed)

    def draw(sample, *size):
        return sample(*size, generator=generator).to(device, dtype)

    size = len(counts), shape.weights
    noise = torch.tensor([6.0, 3.0], dtype=torch.float64, device=device).repeat(len(counts), shape.noises, 1)
    stack = Stack(shape, draw(torch.randn, *size), draw(torch.rand, *size) * 0.5 + 2**-6, noise)
    rows = []
    for index, count in enumerate(counts):
        x, y = draw(torch.randn, count + 3, shape.sizes[0]), draw(torch.randn, count + 3, shape.targets)
        y[::7] += outlier
        if not shape.noises:
            y = (y.abs() * (100 if shape.sizes[-1] < 100 else 10**5)).floor() % max(shape.sizes[-1], 2)
        rows.append(Rows(x, y, draw(torch.rand, count + 3) * 4 if index % 2 else None, count // 2, count, 11 + index))
    return stack, Visits(rows)


def batches(bounds):
    """For networks that remember some rows already. The probe is not any one step."""
    bounds = torch.as_tensor(bounds)
    return Batches(bounds, bounds[:, -1].clamp(max=150), torch.tensor([3.0, 0.5]).repeat(len(bounds), 1))


def assert_same_state(stack, exact, tolerance):
    """Means by their norm; variances and noises one by one."""
    assert (stack.mean.cpu() - exact.mean).norm() <= tolerance * exact.mean.norm()
    torch.testing.assert_close(stack.var.cpu().double(), exact.var, rtol=10 * tolerance, atol=0)
    torch.testing.assert_close(stack.noise.cpu(), exact.noise, rtol=tolerance, atol=0)


def check_predictions(shape, counts, device):
    def outputs(**options):
        stack, visits = problem(shape, counts, **options)
        return predict.predict(stack, Visits([rows._replace(seed=-1) for rows in visits.rows])).cpu().double()

    torch.testing.assert_close(outputs(device=device), outputs(dtype=torch.float64), rtol=2e-5, atol=2e-6)
