"""Each column gets its type, however its values are spelt."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

NAN = np.nan


@pytest.fixture
def column(read):
    def column(cells, arguments="", delimiter=","):
        text = pd.DataFrame({"x": cells, "y": 1}).to_csv(index=False, sep=delimiter)
        return read(text, f"--target y {arguments}").x

    return column


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200.50 ", "-$3.00", "($4.25)", "$(5)", "$-6", "0"], [1200.5, -3, -4.25, -5, -6, 0]),
        (["1.200,5 €", "-3,25\xa0€", ""], [1200.5, -3.25, NAN]),
        (["USD 5", "USD 7.5"], [5, 7.5]),
        (["R$ 1,5", "R$ 2"], [1.5, 2]),
        (["12.5%", "-3 %", "NA"], [12.5, -3, NAN]),
        (["(1.5)", "2.5-", "−3", "+4", ".5", "1E-2"], [-1.5, -2.5, -3, 4, 0.5, 0.01]),
        (["1'234.5", "1 234.5", "1\u202f234.5", "12,345,678"], [1234.5, 1234.5, 1234.5, 12345678]),
        ([f"{i}.5 kg" for i in range(11)], np.arange(11) + 0.5),
        ([f"{i} m²" for i in range(11)], range(11)),
        ([f"{i}m2" for i in range(11)], range(11)),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["true", "FALSE", "True"], [1, 0, 1]),
        (["true", "", "false"], [1, NAN, 0]),
        (["1" + "0" * 25, "2"], [1e25, 2]),
    ],
)
def test_numbers(column, cells, values):
    read = column(cells)
    assert pd.api.types.infer_dtype(read) in ("integer", "floating", "boolean")
    np.testing.assert_array_equal(read.astype(float), values)


@given(
    values=st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=9),
    marks=st.sampled_from([",.", ".,", " ,", "'.", "\xa0,"]),
    form=st.sampled_from(["{}", "${}", "{} €", "{}%", " £ {} "]),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_amount_is_read_back(column, values, marks, form, delimiter):
    cells = [form.format(f"{value / 100:,.2f}".translate(str.maketrans(",.", marks))) for value in values]
    np.testing.assert_array_equal(column(cells, delimiter=delimiter), np.array(values) / 100)


@pytest.mark.parametrize(
    "cells",
    [
        ["0", "1", "2", "3+", "3+"],
        ["36 months", "60 months"],
        ["18-25", "26-35"],
        [f"{i}th" for i in range(4, 20)],
        [f"{row}{seat}" for row in range(9) for seat in "ABC"],
        [f"A{i}" for i in range(20)],
        ["1.2.10", "1.3.11"],
        ["Jan", "May", "now"],
        ["Mar 12", "Marketing 24"],
        ["10.0.0.1", "192.168.1.1"],
        ["None", "yes", "true!"],
    ],
)
def test_text_stays_text(column, cells):
    assert column(cells).tolist() == cells


MOMENTS = pd.to_datetime(["2024-01-31 00:05", "1999-12-01 13:30", "2031-05-06 12:00"])
DAY_FORMS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y"]
DAY_FORMS += ["%d %b %Y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%b %d %Y", "%A, %d %B %Y", "%a, %b %d, %Y"]


@pytest.mark.parametrize("day", DAY_FORMS)
@pytest.mark.parametrize("clock", ["", " %H:%M", " %I:%M:%S %p"])
def test_dates(column, day, clock):
    expected = MOMENTS if clock else MOMENTS.normalize()
    assert column([*MOMENTS.strftime(day + clock), "NA"]).tolist() == [*expected, pd.NaT]


@pytest.mark.parametrize(
    ("cells", "moments"),
    [
        (["2024-03-01T10:00:00+02:00", "2024-03-01 09:00:00.5Z"], ["2024-03-01 08:00", "2024-03-01 09:00:00.5"]),
        (["2024-03-01 10:00:00 UTC"], ["2024-03-01 10:00"]),
        (["3/1/2024 1:05 PM", "3/13/2024", "March 4th, 2024"], ["2024-03-01 13:05", "2024-03-13", "2024-03-04"]),
        (["1 May 2024", "2 June 2024", "3 Jul 2024"], ["2024-05-01", "2024-06-02", "2024-07-03"]),
        (["2024-03", "Apr 2024", "May-24", "06/2024"], ["2024-03-01", "2024-04-01", "2024-05-01", "2024-06-01"]),
    ],
)
def test_dates_in_mixed_spellings(column, cells, moments):
    assert column(cells).tolist() == [*map(pd.Timestamp, moments)]


@pytest.mark.parametrize(
    ("cell", "order", "day"),
    [("01/02/2024", "dmy", "2024-02-01"), ("01/02/2024", "mdy", "2024-01-02"), ("24-03-15", "ymd", "2024-03-15")],
)
def test_ambiguous_date_needs_its_order(column, cell, order, day):
    with pytest.raises(ValueError, match=f"line 2, column 'x': '{cell}' may begin with the day.*--date-order"):
        column([cell])
    assert column([cell], f"--date-order {order}").item() == pd.Timestamp(day)


def test_date_order_comes_from_any_row_or_from_another_column(read):
    frame = read("a,b,y\n" + "01/02/2024,03/04/2024,1\n" * 2000 + "13/02/2024,03/04/2024,1\n")
    assert frame.iloc[0, :2].tolist() == [pd.Timestamp("2024-02-01"), pd.Timestamp("2024-04-03")]


def test_times_and_durations(column):
    assert column(["9:05", "1:30 pm", "23:59:59"]).tolist() == [
        *map(datetime.time, [9, 13, 23], [5, 30, 59], [0, 0, 59])
    ]
    durations = pd.to_timedelta(["1 days 02:00:00", "-90min", None, "3 days"])
    assert column(durations).tolist() == durations.tolist()
    assert column(["25:30", "1:00:30"]).dt.total_seconds().tolist() == [91_800, 3630]


@pytest.mark.parametrize(
    ("cells", "stray"),
    [
        (["1", "2", "about 5"], "about 5"),
        (["1.5", "2.5", "inf"], "inf"),
        (["1.5", "2.5", "#DIV/0!"], "#DIV/0!"),
        (["1.5", "2.5", "3,5"], "3,5"),
        (["$1", "$2", "€3"], "€3"),
        ([*map(str, range(11)), "None", "None"], "None"),
        ([*(f"{i}.5k" for i in range(11)), "900"], "900"),
        (["2024-01-01", "2024-01-02", "soon"], "soon"),
        (["2024-01-01", "2024-01-02", "2024-02-30"], "2024-02-30"),
        (["2024-01-01", "2024-01-02", "2024-13-01"], "2024-13-01"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "01/15/2024"),
    ],
)
def test_stray_cell_is_refused_or_named_missing(column, cells, stray):
    with pytest.raises(ValueError, match=f"line {cells.index(stray) + 2}, column 'x'.*--missing stray.*--text"):
        column(cells)
    for value in (stray, "stray"):
        assert column(cells, f"--missing '{value}'").isna().tolist() == [cell == stray for cell in cells]
    assert column(cells, "--text x").tolist() == cells


@pytest.mark.parametrize("cells", [["-200", "1", "-200"], ["-200.0", "1.5", "-200.00"], ["-200,0", "1,5", "-200"]])
def test_missing_number_is_found_in_any_notation(column, cells, capsys):
    assert column(cells, "--missing -200 unknown").isna().tolist() == [True, False, True]
    assert "Missing values: 'x' (2)" in capsys.readouterr().err


def test_missing_number_is_found_in_single_precision(read):
    np.save("t.npy", np.array([[-99.9, 1], [2, 3]], np.float32))
    assert read(None, "--target 1 --missing -99.9", "t.npy")["0"].isna().tolist() == [True, False]


def test_label_that_is_kept_is_still_a_gap_among_numbers(read):
    frame = read("x,region,y\n$1,NA,1\nNA,EU,2\n", "--target y --not-missing NA")
    assert frame.region.tolist() == ["NA", "EU"]
    assert frame.x.isna().tolist() == [False, True]


def test_codes_read_as_numbers_are_noted(column, capsys):
    assert column(["01234", "98765"]).tolist() == [1234, 98765]
    assert "holds '01234'. If these are codes, use --text" in capsys.readouterr().err
    assert column(["01234", "98765"], "--text x").tolist() == ["01234", "98765"]


def test_whole_numbers_are_integers_however_they_are_written(column):
    assert [column(cells).dtype for cells in (["1.0", "2.0"], ["$1", "$2"], ["1e-12", "2"])] == [int, int, float]
    assert column(["1", "2"], "--numbers x").dtype == float


def test_each_column_has_its_own_decimal_mark(read):
    frame = read("a;b;y\n1,5;2.25;1\n1.200;1,000;2\n")
    assert frame[["a", "b"]].to_numpy().tolist() == [[1.5, 2.25], [1200, 1000]]


def test_parquet_keeps_its_types(read):
    frame = pd.DataFrame({"code": pd.Categorical(["7", "8"]), "name": ["a", None], "when": MOMENTS[:2], "y": [1, 2]})
    frame["count"] = pd.array([1, None], "Int64")
    frame.assign(day=MOMENTS[:2].date, clock=MOMENTS[:2].time, price=[Decimal("1.500"), Decimal(2)]).to_parquet(
        "t.parquet"
    )
    typed = read(name="t.parquet")
    assert typed.dtypes.map(lambda dtype: dtype.name).tolist()[:2] == ["category", "object"]
    assert typed.iloc[0].tolist() == ["7", "a", MOMENTS[0], 1, 1, MOMENTS[0].normalize(), MOMENTS[0].time(), 1.5]
    assert typed.iloc[1].isna().sum() == 2


def test_column_of_lists_is_named(read):
    pd.DataFrame({"tags": [[1], [2, 3]], "x": [1, 2], "y": [1, 2]}).to_parquet("t.parquet")
    with pytest.raises(ValueError, match=r"'tags' holds lists.*--drop"):
        read(name="t.parquet")
    assert list(read(None, "--target y --drop tags", "t.parquet")) == ["x", "y"]
