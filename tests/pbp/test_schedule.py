import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from aebgpu import PBPRegressor, fit_many
from aebgpu.kernels.stack import GAUSSIAN, Shape
from aebgpu.ops.pbp.schedule import Pass, Schedule, batches
from aebgpu.pbp.training import recipe
from aebgpu.pbp.training.settings import Settings

SHAPE = Shape((250, 63, 63, 2), GAUSSIAN)


def planned_steps(model, rows):
    settings = Settings.of(vars(model))
    (work,) = recipe.work(settings, [SHAPE], 1, rows, recipe.epochs(settings, rows))
    return work.steps("cuda")


def steps(model):
    return [entry["steps"] for entry in model.history_]


@given(
    batch_size=st.sampled_from([2, 100, 10**6, None]),
    width=st.integers(1, 3000),
    epochs=st.integers(1, 1000),
    remembered=st.integers(0, 10**7),
    count=st.integers(0, 50_000),
)
def test_steps_cover_the_rows_once(batch_size, width, epochs, remembered, count):
    bounds = Schedule.of(Shape((20, width, 1), GAUSSIAN), batch_size, epochs, "cuda").bounds(remembered, count)
    assert (bounds[0], bounds[-1]) == (0, count)
    assert ((np.diff(bounds) > 0) & (np.diff(bounds) <= (batch_size or 4096))).all()


@given(rows=st.floats(1, 6).map(lambda power: int(10**power)))
@example(463_715)
def test_a_default_fit_on_a_gpu_takes_at_most_4000_steps(rows):
    assert planned_steps(PBPRegressor(), rows) <= 4000


@given(shares=st.lists(st.integers(0, 700), min_size=2, max_size=4).filter(sum))
def test_each_rank_takes_all_its_rows_in_the_same_steps(shares):
    total = sum(shares)
    whole = Pass(Schedule.of(SHAPE, None, 10, "cpu").bounds(100, total), np.array([total]), 100, total)
    own = [batches([whole], [share], 256) for share in shares]
    assert [each.bounds[0, -1].item() for each in own] == shares
    assert np.abs(sum(each.bounds[0].numpy() for each in own) - whole.bounds).max() < len(shares)
    assert all(each.memory.equal(own[0].memory) for each in own)


@pytest.mark.parametrize("options", [{}, {"retention": 1.0}, {"batch_size": 40}])
def test_the_choice_of_device_counts_the_steps_that_a_fit_takes(problem, options):
    model = PBPRegressor(3, n_epochs=9, n_estimators=1, batch_size=4096, validation_fraction=0, head=False)
    model.set_params(device="cpu", **options).fit(*problem(3000))
    assert sum(steps(model)) == planned_steps(model, 3000)


def test_the_probe_of_very_wide_rows_is_no_larger_than_a_batch():
    schedule = Schedule.of(Shape((10**6, 8, 1), GAUSSIAN), None, 10, "cuda")
    assert schedule.probe == schedule.largest == 16


def test_a_cpu_sweeps_few_rows_and_batches_many(problem):
    few, many = (problem(rows) for rows in (300, 60_000))
    model = PBPRegressor(40, n_epochs=3, n_estimators=1, validation_fraction=0, ramps=False, head=False, device="cpu")
    wide = [(np.tile(X, 20), y) for X, y in (few, many)]
    swept, batched = fit_many(model, wide)
    assert steps(swept) == [300] * 3
    assert max(steps(batched)[1:]) < 300
    np.testing.assert_array_equal(steps(batched), steps(model.fit(*wide[1])))
