import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aebgpu.kernels.encoding import SEGMENTS
from aebgpu.ops.pbp.encode import encode, encoded
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.inputs.scaling import Scaling, Style
from aebgpu.pbp.records import map_tensors

STYLES = {
    "standardised": Style(robust=False, most_tents=0, expects_gaps=False, whiten=False, same_units=False, scale=1.0),
    "whitened": Style(robust=False, most_tents=0, expects_gaps=False, whiten=True, same_units=False, scale=0.5),
    "ramps": Style(robust=True, most_tents=100, expects_gaps=False, whiten=False, same_units=False, scale=0.5),
    "all": Style(robust=True, most_tents=512, expects_gaps=False, whiten=True, same_units=False, scale=0.5),
}
BACKENDS = pytest.mark.parametrize("backend", ["numba", "triton", "torch"])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def problem(rows, features, dtype, style, seed=0):
    """New rows, and an encoding learnt from others. Far from zero, with gaps, ties and every fifth a category."""
    random = np.random.default_rng(seed)
    values = random.standard_normal((300 + rows, features))
    values[:, 1::5] = values[:, 1::5].round()
    values[300:] *= 2
    values += random.standard_normal(features) * (1e9 if dtype == torch.float64 else 100)
    values[:, 2::5] = random.integers(-1, 4, values[:, 2::5].shape)
    values[:, ::3][random.random(values[:, ::3].shape) < 0.1] = np.nan
    sample, x = torch.tensor(values, dtype=dtype).split([300, rows])
    levels = [range(-1, 3) if feature % 5 == 2 else range(0) for feature in range(features)]
    targets = random.standard_normal((300, 1))
    return x.clone(), Scaling.learn(sample, targets, Moments.of(sample), 300, levels, style).encoding


def assert_as_defined(x, encoding, device):
    found, too_large = encode(x.to(device), map_tensors(encoding, lambda tensor: tensor.to(device)))
    exact = encoded(x.double(), encoding, torch.float64)
    assert found.dtype == torch.float32
    assert not too_large.item()
    errors = found.cpu() - exact
    plain = slice(encoding.plain)
    assert (errors[:, plain].norm(dim=1) <= 1e-6 * exact[:, plain].norm(dim=1)).all()
    assert errors.abs()[:, encoding.plain :].le(2e-5).all()  # a ramp magnifies the rounding of its input


@BACKENDS
@DTYPES
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("rows", "features"), [(1, 1), (67, 43), (33, 16)])
def test_agrees_with_the_definition(use_backend, poisoned_memory, backend, dtype, style, rows, features):
    x, encoding = problem(rows, features, dtype, STYLES[style])
    x[-1, -1] = -1e30
    assert_as_defined(x, encoding, use_backend(backend))


@given(rows=st.integers(1, 100), features=st.integers(1, 70), style=st.sampled_from(list(STYLES.values())))
def test_any_shape_on_the_cpu(poisoned_memory, rows, features, style):
    assert_as_defined(*problem(rows, features, torch.float64, style, seed=rows), "cpu")


@BACKENDS
@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, -torch.inf), (torch.float64, 1e200)])
@pytest.mark.parametrize("place", [(0, 0), (39, 2), (33, 36)])
def test_a_value_too_large_to_square_is_reported(use_backend, backend, dtype, value, place):
    device = use_backend(backend)
    x, encoding = problem(40, 37, dtype, STYLES["standardised"])
    x[place] = value
    assert encode(x.to(device), map_tensors(encoding, lambda tensor: tensor.to(device)))[1].item()


def test_a_row_does_not_depend_on_the_others(poisoned_memory):
    x, encoding = problem(70, 21, torch.float64, STYLES["all"])
    together, _ = encode(x, encoding)
    for size in (1, 5, 33):
        assert torch.equal(torch.cat([encode(part, encoding)[0] for part in x.split(size)]), together)


def test_the_definition_gives_what_it_says():
    _, encoding = problem(1, 1, torch.float32, STYLES["ramps"])
    reach = 2 * encoding.limit[0].item()
    standardised = torch.linspace(-3 * reach, 3 * reach, 2001, dtype=torch.float64)
    x = torch.cat([encoding.shift[0] + standardised / encoding.factor[0], torch.tensor([torch.nan])])
    inputs = encoded(x[:, None], encoding, torch.float64)
    assert inputs[-1, :2].tolist() == [0, encoding.factor[1]]
    number, gap_flag, rank = inputs[:-1, :3].T
    is_linear = standardised.abs() < encoding.limit[0].item()
    torch.testing.assert_close(number[is_linear], standardised[is_linear])
    assert (number.diff() > 0).all()
    assert number.abs().max() < reach
    assert not gap_flag.any()
    assert (rank.diff() >= 0).all()
    tents = inputs[:-1, 3:]
    assert tents.amax(0).min() > 0
    assert not tents[[0, -1]].any()
    assert (tents > 0).sum(1).max() <= np.log2(SEGMENTS)
