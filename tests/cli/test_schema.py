import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aebgpu.cli.arguments import build_parser
from aebgpu.cli.rows import Rows
from aebgpu.cli.schema import Schema
from aebgpu.cli.tables import open_table

TRAINING = "id,y,x,code,flag\nann,1,10,007,true\nbob,2,?,007,false\ncy,3,20,A,true\ndi,4,30,A,true\n"


def encode(schema, text):
    Path("new.csv").write_text(text)
    schema = Schema.from_json(json.loads(json.dumps(schema.to_json())))
    names = [column.name for column in schema.features + schema.targets]
    table = open_table(build_parser().parse_args(["predict", "m", "new.csv"]), names)
    schema = schema.matched(table, needs_targets=False)
    return schema.inputs(Rows.read(table, [c.position for c in schema.features if c.categories]))


def test_encoding_is_reported(read, capsys):
    _, X, _ = read(TRAINING)
    np.testing.assert_array_equal(X, [[10, 1, 0, 0, 1], [20, 1, 0, 1, 0], [20, 0, 1, 0, 1], [30, 0, 1, 0, 1]])
    out, err = capsys.readouterr()
    assert "Read 4 rows and 5 columns" in out
    assert "'code' (2 values)" in out
    assert "'id' as an identifier" in err
    assert "1 missing value of 'x'" in err


@given(order=st.permutations(range(4)))
def test_columns_are_matched_by_name_in_any_order(read, order):
    lines = [["X", "code", "flag", "other"], ["5", "007", "TRUE", "a"], ["", "A", "FALSE", "b"]]
    X = encode(read(TRAINING)[0], "\n".join(",".join(line[i] for i in order) for line in lines))
    np.testing.assert_array_equal(X, [[5, 1, 0, 0, 1], [20, 0, 1, 1, 0]])


@pytest.mark.parametrize("line", ["eve,9,5,007,true", "eve,5,007,true"])
def test_without_a_header_columns_are_matched_by_order_with_or_without_the_target(read, line):
    np.testing.assert_array_equal(encode(read(TRAINING)[0], line), [[5, 1, 0, 0, 1]])


@pytest.mark.parametrize(("text", "message"), [("x,code\n1,A", "no column 'flag'"), ("5,A,true", "5, or 4 without")])
def test_missing_column_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        encode(read(TRAINING)[0], text)


def test_unseen_category_and_a_row_of_missing_values_are_kept(read, capsys):
    X = encode(read(TRAINING)[0], "x,code,flag\nNA,NA,NA\n,,\n1,B,true\n")
    np.testing.assert_array_equal(X, [[20, 0, 0, 0, 0], [1, 0, 0, 0, 1]])
    assert "without 'code': missing, 'B'" in capsys.readouterr().err


def test_name_in_another_case_does_not_stand_in_if_it_is_another_column(read):
    with pytest.raises(ValueError, match="no column 'Y'"):
        encode(read("x,Y,y\n1,2,3\n4,5,6\n")[0], "x,y\n1,3\n")


def test_one_column_of_decimal_commas_is_not_taken_for_two(read):
    with pytest.raises(ValueError, match=r"line 1 has 1 value.*--delimiter"):
        encode(read("x;y\n1,5;2\n3;4\n")[0], "x\n1,5\n2,5\n")


def test_classes_are_the_same_in_every_spelling(read):
    schema, _, y = read("x,y\n1,true\n2,TRUE\n3,False\n4,None\n5,None\n6,false\n")
    assert (schema.classes, y.tolist()) == (["False", "None", "True"], [2, 2, 0, 1, 1, 0])


def test_codes_read_as_numbers_are_noted(read, capsys):
    text = "zip,y\n01234,1\n98765,2\n"
    assert read(text)[1].tolist() == [[1234], [98765]]
    assert "holds '01234'. If these are codes, use --text" in capsys.readouterr().err
    assert read(text, "--target y --text zip")[0].features[0].categories == ["01234", "98765"]


@pytest.mark.parametrize(
    "form", ["2024-03-0{}", "{}/3/24", "0{}.03.2024", "0{}-Mar-2024", "2024-03-01 0{}:00", "{}:30"]
)
@pytest.mark.parametrize(("days", "n_inputs"), [("1234", 1), ("1122", 3)])
def test_dates_are_noted(read, capsys, form, days, n_inputs):
    _, X, _ = read("when,x,y\n" + "".join(f"{form.format(day)},1,2\n" for day in days))
    assert X.shape[1] == n_inputs
    assert "'when' holds dates or times" in capsys.readouterr().err


def test_rows_without_a_target_are_counted(read, capsys):
    _, X, y = read("x,y\n1,\n2,5\n3,?\n4,6\n")
    np.testing.assert_array_equal(np.c_[X, y], [[2, 5], [4, 6]])
    assert "2 rows without a target, the first at table.csv, line 2" in capsys.readouterr().err


def test_held_out_rows_do_not_shape_the_encoding(read):
    schema, _, y = read("x,y\n1,1\n3,\n5,3\n100,4\n", "--target y --train-rows 3")
    assert (schema.features[0].mean, y.tolist()) == (3, [1, 3])


@pytest.mark.parametrize(
    ("arguments", "classes", "n_inputs"),
    [
        ("--target y --drop 2 flag", None, 2),
        ("--target code", ["007", "A"], 4),
        ("--target y --task classification --text id", ["1", "2", "3", "4"], 9),
    ],
)
def test_options_choose_the_task_and_the_columns(read, arguments, classes, n_inputs):
    schema, X, _ = read(TRAINING, arguments)
    assert (schema.classes, X.shape[1]) == (classes, n_inputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target id", "over half of it distinct"),
        ("--target flag --task regression", "line 2, column 'flag'"),
        ("--target y flag", "must all be numbers"),
        ("--target y --drop 1", "both --target and --drop"),
        ("--target y --drop x code flag", "no column left"),
        ("--target code --train-rows 2 --task classification", "only the class '007'"),
        ("--target 5", "no column '5'"),
        ("--target y --holdout 0.99", "no row left"),
    ],
)
def test_impossible_choices_are_refused(read, arguments, message):
    with pytest.raises(ValueError, match=message):
        read(TRAINING, arguments)
