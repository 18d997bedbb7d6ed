"""A file as people save it gives the clean file's frame, or a message that names the cause."""

import gzip
import io
import re
import signal
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aebgpu.cli.reading import table
from aebgpu.cli.reading.text import TextTable

CLEAN = "size,town,y\n1250.5,Zürich,1.5\n2.25,New York,2.5\n3,Zürich,-4\n,New York,8\n"
Y_CLEAN = [1.5, 2.5, -4, 8]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def workbook(title_rows=0, **sheets):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=title_rows)
    return buffer.getvalue()


FRAME = pd.read_csv(io.StringIO(CLEAN))
SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned": ' size  town y\n1250.5\tZürich  1.5 \n  2.25 "New York" 2.5\n 3  Zürich -4\n ?  "New York"  8\n',
    "decimal commas": EUROPEAN,
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "thousands points": EUROPEAN.replace("1250", "1.250"),
    "thousands spaces": EUROPEAN.replace("1250", "1\xa0250"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "spaces": CLEAN.replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "header in capitals": CLEAN.replace("size,town,y", "SIZE,TOWN,Y"),
    "separate accents": CLEAN.replace("ü", "u\u0308", 1),
    "row numbers": "".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN.splitlines(keepends=True))),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "no last line end": CLEAN.strip(),
    "NA": CLEAN.replace("\n,", "\nNA,"),
}


@pytest.mark.parametrize(
    ("content", "name", "arguments"),
    [
        *(pytest.param(text, "t.csv", "", id=form) for form, text in SAME.items()),
        pytest.param(gzip.compress(CLEAN.encode()), "t.CSV.GZ", "", id="gzip"),
        pytest.param(zipped(**{"d/t.csv": CLEAN, "__MACOSX/._t.csv": ""}), "t.zip", "", id="zip"),
        pytest.param(FRAME.to_parquet(), "t.parquet", "", id="parquet"),
        pytest.param(FRAME.to_parquet(), "t.parquet.gzip", "", id="parquet.gzip"),
        pytest.param(workbook(a=FRAME), "t.xlsx", "", id="xlsx"),
        pytest.param(workbook(2, notes=FRAME[:0], b=FRAME), "t.XLSX", "--sheet b", id="second sheet"),
        pytest.param(CLEAN.encode("cp1252"), "t.txt", "--encoding cp1252", id="cp1252"),
        pytest.param(CLEAN.encode("utf-16"), "t.txt", "--encoding utf-16", id="utf-16"),
        pytest.param("a,b,c\n" + CLEAN, "t.csv", "--skip-lines 1", id="two headers"),
    ],
)
def test_form_gives_the_clean_result(read, content, name, arguments):
    frame = read(content, f"--target y {arguments}", name).rename(columns=str.lower)
    np.testing.assert_array_equal(frame[["size", "y"]], FRAME[["size", "y"]])
    assert frame.town.map(table.tidy).tolist() == FRAME.town.tolist()


@pytest.mark.parametrize("title", ["", "Sales\n\n"])
def test_first_row_of_a_file_without_a_header_is_kept(read, title):
    assert read(title + CLEAN.partition("\n")[2], "--target 2")["2"].tolist() == Y_CLEAN


def test_damaged_first_row_is_no_title(read):
    with pytest.raises(ValueError, match="line 1 has 2 values"):
        read("1,2\n3,9,5\n6,7,8\n", "--target 0")


def test_rows_know_their_lines(read):
    with pytest.warns(UserWarning, match="line 3: a quoted value runs over several lines"):
        frame = read('x,t,y\n,,\n1,"a\n\nb",2\n,,\n3,5" nail,4\n\n5,"a,""b",6\n\n')
    assert frame.t.to_dict() == {3: "a\n\nb", 7: '5" nail', 9: 'a,"b'}


def test_workbook_keeps_its_types_beside_typed_in_values(read):
    days = pd.to_datetime(["2024-01-02", "2024-03-04"])
    sheet = pd.DataFrame(
        {"day": days, "flag": [True, False], "x": [1.234, 950], "note": ["a\nb", "c"], "y": ["$1", "$2"]}
    )
    frame = read(workbook(2, a=sheet), name="t.xlsx")
    assert frame.to_numpy().tolist() == [[days[0], True, 1.234, "a b", 1], [days[1], False, 950, "c", 2]]
    assert frame.index.tolist() == [4, 5]


def test_numbers_stored_as_text_in_parquet_need_their_decimal_mark(read):
    pd.DataFrame({"x": ["1,234", "2"], "y": [1.5, 2.25]}).to_parquet("t.parquet")
    with pytest.raises(ValueError, match=r"row 1, column 'x'.*--decimal"):
        read(name="t.parquet")
    np.testing.assert_array_equal(read(None, "--target y --decimal ,", "t.parquet"), [[1.234, 1.5], [2, 2.25]])


@pytest.mark.parametrize("mark", ";|")
def test_delimiter_inside_every_value_of_a_column_does_not_split_it(read, mark):
    assert read(f"x,genre,y\n1,a{mark}b,2\n3,a{mark}b,4\n").genre.tolist() == [f"a{mark}b"] * 2


def test_decimal_commas_between_spaces(read):
    frame = read("1,5 2,25 -3\n4,5 6 7,75\n", "--target 0")
    np.testing.assert_array_equal(frame, [[1.5, 2.25, -3], [4.5, 6, 7.75]])


def test_interruption_while_pandas_reads_is_not_blamed_on_the_file(read, monkeypatch):
    def interrupted(*_):
        yield "1,2\n"
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(TextTable, "_checked_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        read("x,y\n1,2\n")


def test_npy(read):
    np.save("t.npy", np.arange(12, dtype=">f4").reshape(4, 3))
    frame = read(None, "--target 0", "t.npy")
    np.testing.assert_array_equal(frame, np.arange(12).reshape(4, 3))
    np.save("t.npy", np.array([[{}, 1]]))
    with pytest.raises(ValueError, match="not what its name says"):
        read(None, "--target 0", "t.npy")


@given(
    shape=st.tuples(st.integers(2, 8), st.integers(2, 6)),
    seed=st.integers(0, 2**16),
    form=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", "."), (" ", "."), ("|", ".")]),
    header=st.booleans(),
    line_end=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_what_pandas_writes_is_read_back(read, shape, seed, form, header, line_end):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=shape) * 10.0 ** generator.integers(-8, 9, shape)
    frame = pd.DataFrame(values).add_prefix("c")
    text = frame.to_csv(sep=form[0], decimal=form[1], header=header, index=False, lineterminator=line_end)
    frame = read(text, "--target 0")
    np.testing.assert_array_equal(frame, values)


@pytest.mark.filterwarnings("ignore:.*several lines")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("x,y\n", "has no rows.*--no-header"),
        ("x,z,y\n1,2,3\n\n4,5\n6,7,8\n", "line 4 has 2 values where the table has 3"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "line 3 has 3 values"),
        ("x,y\n1,2\n3,4,5,6\n6,7\n", "line 3 has 4 values"),
        ("x,y\n1,2,,4\n3,4\n6,7\n", "line 2 has 4 values"),
        ('y,x\n1,a\n2,a\n3,"b\n4,b\n', "line 4 opens a quote"),
        ('x,t,y\n1,"a\nb",2\n\n3,a,4\nabout 5,a,6\n', "line 6, column 'x': 'about 5' is not a number"),
        ("x,y\n1,2\ninf,4\n5,6\n", "line 3, column 'x': 'inf'"),
        ("x;y\n1,5;2\n2,5;4\n1.5;6\n", "line 4, column 'x': '1.5'"),
        ("x;y\n1,234;2\n7;4\n", "line 2, column 'x': '1,234' may have decimals or thousands.*--decimal"),
        ("x;y\n950;2\n1.234;4\n", "line 3, column 'x': '1.234' may have decimals or thousands.*--decimal"),
        pytest.param("x;y\n" + "1;2\n" * 400 + "1,234;2\n", "line 402, column 'x'.*--decimal", id="late comma"),
        pytest.param("x,y\n" + "950,2\n" * 400 + "1.200,2\n", "line 402, column 'x'.*--decimal", id="late point"),
        ("y,2019,2020,2021\na,1,2,3\na,4,5,6\nb,7,8\n", "line 4 has 3 values"),
        ("town,2019,2020,2021\na,1,5,3\nb,4,5,6\n", "line 1 may be names or values"),
        (",0,1,2\n0,1.5,2,3\n1,4,5,6\n", "line 1 may be names or values"),
        ('x,t,y\n1,a,2\n3,"a,b"\n4,a,5\n', "line 3 has 2 values"),
        ("x,y\n" + "".join(f"None,1\nNone,1\n{i},2\n" for i in range(11)), "line 2, column 'x': 'None'"),
        ("by,me,\nx,z,y\n1,2,3\n4,5,6\n", "no column 'y'.*--skip-lines"),
        ("x y\n1 2\n3 4 5\n6 7\n", "line 3 has 3 values"),
        ("t,x,y\na,1,2\na,3,4\nTotal,4,6\n", "line 4.*totals"),
        ("a,2019\n1,2\n3,4\n5,6\n", "line 1 may be names or values.*--header"),
        ("x,x,y\n1,2,3\n", "several columns called 'x'"),
        ("x,z\n1,2\n", "no column 'y'. Its columns are 'x', 'z'"),
        (CLEAN.encode("cp1252"), "not utf-8 text.*--encoding"),
    ],
)
def test_bad_text_names_the_file_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=rf"^table\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (gzip.compress(CLEAN.encode())[:-9], "t.gz", "cut short"),
        (zipped(a=CLEAN, b=CLEAN), "t.zip", "must hold one file"),
        (CLEAN, "t.zip", "damaged"),
        (CLEAN, "t.parquet", "not what its name says"),
        (CLEAN, "t.xlsx", "not what its name says"),
        (CLEAN, "t.feather", "not a file that aebgpu reads"),
    ],
    ids=range(6),
)
def test_bad_container_names_the_file_and_the_cause(read, content, name, message):
    with pytest.raises(ValueError, match=rf"^{name}.*{message}"):
        read(content, name=name)


@pytest.mark.parametrize(
    ("extra", "message"), [(",9", "513 values"), (",9,9", "514 values"), (",,9", "514 values"), ("x", "'1x'")]
)
def test_fault_at_the_start_of_a_later_chunk_is_found(read, extra, message):
    """pandas reads this table 1,024 rows at a time, and does not check the length of a chunk's first row."""
    row = ",".join(["1"] * 512)
    with pytest.raises(ValueError, match=f"line 1025.*{message}"):
        read("\n".join([*[row] * 1024, row + extra, row + "0"]), "--target 0")


@pytest.mark.parametrize(("unit", "limit"), [("bytes", 20), ("columns", 2), ("values", 8), ("characters a line", 5)])
def test_size_past_a_limit_is_refused(read, monkeypatch, unit, limit):
    monkeypatch.setitem(table.MAXIMA, unit, limit)
    with pytest.raises(ValueError, match=f"more than {limit} {unit}"):
        read(CLEAN)


@pytest.mark.parametrize("unit", ["bytes", "values"])
@pytest.mark.parametrize("name", ["t.csv.gz", "t.zip", "t.parquet"])
def test_file_that_expands_past_a_limit_is_refused_before_it_is_in_memory(read, monkeypatch, name, unit):
    rows = 10_000_000
    if name == "t.parquet":
        zeros = pyarrow.table(dict.fromkeys("xy", np.zeros(rows, np.int8)))
        pyarrow.parquet.write_table(zeros, name, use_dictionary=False)
    else:
        content = b"x,y\n" + b"0,0\n" * rows
        Path(name).write_bytes(gzip.compress(content, 1) if name == "t.csv.gz" else zipped(t=content))
    monkeypatch.setitem(table.MAXIMA, unit, rows)
    assert Path(name).stat().st_size < rows
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "read", None)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"more than {rows:,} {unit}"):
            read(name=name)
        assert tracemalloc.get_traced_memory()[1] < 3 * rows
    finally:
        tracemalloc.stop()


def test_long_text_that_repeats_in_parquet_takes_its_room_once(read):
    long = pyarrow.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["a" * 10_000])
    pyarrow.parquet.write_table(pyarrow.table({"x": long, "y": np.arange(100_000)}), "t.parquet", store_schema=False)
    before = pyarrow.default_memory_pool().max_memory()
    assert len(set(map(id, read(name="t.parquet").x))) == 1
    assert pyarrow.default_memory_pool().max_memory() - before < 10**8


@pytest.mark.parametrize(
    ("file", "target", "shape", "first_target"),
    [
        ("auto-mpg.data", "0", (398, 9), 18),
        ("housing.data", "13", (506, 14), 24),
        ("winequality-red.csv", "quality", (1599, 12), 5),
    ],
)
def test_published_tables_work_as_they_are(read, public_files, file, target, shape, first_target):
    frame = read((public_files / "files" / file).read_bytes(), f"--target {target}", file)
    assert frame.shape == shape
    assert frame[target].iloc[0] == first_target
    assert frame.select_dtypes("number").shape[1] >= shape[1] - 1
