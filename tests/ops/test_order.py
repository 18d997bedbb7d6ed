import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from aebgpu.kernels.stack import Rows
from aebgpu.ops.pbp.order import row_order


def order(count, seed, turn, first=0, spare=0):
    x = torch.empty(count + spare, 0)
    return row_order(Rows(x, x, None, first, count, seed), turn)


@given(count=st.integers(0, 5000), seed=st.integers(-1, 2**32 - 1), turn=st.integers(0, 10**6))
def test_visits_each_row_outside_the_fold_once(count, seed, turn):
    rows = order(count, seed, turn, first=count // 2 + 9, spare=9)
    assert rows.sort().values.tolist() == [*range(count // 2), *range(count // 2 + 9, count + 9)]


def test_looks_random():
    places = torch.stack([order(10, 0, turn) for turn in range(2000)])
    pairs = (places[:, 0] * 10 + places[:, 1]).bincount(minlength=100).view(10, 10)
    assert chisquare(pairs[~torch.eye(10, dtype=torch.bool)]).pvalue > 1e-3

    rows = order(2**16 + 5, 1, 0).double()
    columns = torch.stack([torch.arange(len(rows)), rows, rows.roll(1), order(len(rows), 1, 1), order(len(rows), 2, 0)])
    assert (columns.corrcoef() - torch.eye(5)).abs().max() < 0.02
