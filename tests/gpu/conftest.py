from tests.pbp.conftest import problem, table  # noqa: F401
