import pytest

from tests.sharded.ranks import Ranks


@pytest.fixture(scope="package")
def ranks_of():
    """Groups by size, kept from test to test unless one fails."""
    groups = {}

    def ranks_of(count):
        if count not in groups or not groups[count].alive:
            groups[count] = Ranks(count)
        return groups[count]

    yield ranks_of
    for group in groups.values():
        group.close()


@pytest.fixture(params=[2, 3], ids="{} ranks".format)
def ranks(request, ranks_of):
    return ranks_of(request.param)


@pytest.fixture
def two_ranks(ranks_of):
    return ranks_of(2)
