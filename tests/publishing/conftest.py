from tests.sharded.conftest import ranks_of, two_ranks  # noqa: F401
