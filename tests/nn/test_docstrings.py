import doctest

import pytest

from aebgpu import MatrixNormalPrior, linalg, nn, optim

PUBLIC = [MatrixNormalPrior, *(getattr(module, name) for module in (nn, optim, linalg) for name in module.__all__)]


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda thing: thing.__name__)
def test_every_public_name_has_an_example_that_runs(thing):
    example = doctest.DocTestParser().get_doctest(thing.__doc__, {}, thing.__name__, None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0
    assert results.failed == 0
