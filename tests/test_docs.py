import doctest
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import aebgpu
from aebgpu.cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's commands run after its Python, which makes their files."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
    for command in re.findall(r"^aebgpu (.*)", "".join(examples(page, "sh")), re.MULTILINE):
        assert main(shlex.split(command, comments=True)) == 0


def test_the_table_of_parameters_has_them_all_with_their_defaults():
    section = (ROOT / "docs" / "estimators.md").read_text(encoding="utf-8").split("## Parameters")[1].split("##")[0]
    defaults = {}
    of_paper = {}
    for names, values, in_paper in re.findall(r"^\| (`.*?)\|(.*?)\|(.*?)\|", section, re.MULTILINE):
        names = re.findall(r"\w+", names)
        defaults.update(zip(names, eval(f"[{values.replace('`', '')}]"), strict=True))
        of_paper.update(zip(names, eval(f"[{in_paper.replace('`', '')}]"), strict=False))
    assert defaults == aebgpu.PBPRegressor().get_params()
    assert defaults | of_paper == aebgpu.PBPRegressor.paper().get_params()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", [name for name in aebgpu.__all__ if not inspect.ismodule(getattr(aebgpu, name))])
def test_every_public_name_has_an_example_that_runs_and_documents_its_members(name):
    thing = getattr(aebgpu, name)
    runner = doctest.DocTestRunner()
    results = [runner.run(example) for example in doctest.DocTestFinder().find(thing)]
    assert sum(each.attempted for each in results) > 0
    assert sum(each.failed for each in results) == 0
    own_classes = [each for each in getattr(thing, "__mro__", ()) if each.__module__.startswith("aebgpu")]
    for own in own_classes:
        members = inspect.getmembers(own, lambda member: inspect.isfunction(member) or isinstance(member, property))
        for member, value in members:
            is_documented = inspect.getdoc(value) or member in thing.__doc__
            assert is_documented or member.startswith("_") or member not in vars(own), member


def test_importing_the_package_loads_nothing_heavy():
    heavy = "{'torch', 'cupy', 'triton', 'numba', 'sklearn', 'matplotlib'}"
    code = f"import sys, aebgpu; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "[]"
