import math

import pytest
import torch

from bench import accuracy, report, speed
from bench.report import Table, Target, column


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        (Target("Time", 2.0, most=2), "met     Time, at most 2: 2"),
        (Target("Time", math.nan, most=2), "MISSED  Time, at most 2: nan"),
        (Target("Gain", {"a": 3, "b": 1.5}, least=1), "met     Gain, at least 1: 1.5 to 3"),
        (Target("Gain", {"a": 0, "b": 1.5, "c": 3}, 1, 2), "MISSED  Gain, at least 1 and at most 2: a 0; c 3"),
        (Target("Gain", {}, least=1), "not run Gain, at least 1"),
    ],
)
def test_a_target_is_marked(target, verdict):
    assert target.verdict() == verdict


def test_a_column_names_its_numbers_by_their_rows():
    rows = [{"n": 1000, "Type": "a", "Time": 1}, {"n": 1000, "Type": "b", "Time": 2.5}, {"n": 5, "Time": None}]
    assert column(rows, "Time") == {"1,000, a": 1, "1,000, b": 2.5}


def test_a_page_has_the_figures_and_no_target(tmp_path):
    place = report.Place(tmp_path / "results", tmp_path)
    table = Table("Title", "Method.", [{"Seconds": 1.25}], targets=[Target("An aim", 1.25, most=1)])
    report.store(place, "calls", "python -m bench calls", torch.device("cpu"), [table])
    report.write_page(place, "Speed", speed.NAMES)
    assert "| 1.25 |" in (tmp_path / "speed.md").read_text(encoding="utf-8")
    assert "An aim" not in (tmp_path / "speed.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("title", "names"), [("Accuracy", accuracy.NAMES), ("Speed", speed.NAMES)])
def test_the_published_pages_are_those_of_the_stored_results(tmp_path, title, names):
    report.write_page(report.PUBLISHED._replace(pages=tmp_path), title, names)
    (page,) = tmp_path.iterdir()
    assert page.read_text(encoding="utf-8") == (report.PUBLISHED.pages / page.name).read_text(encoding="utf-8")
