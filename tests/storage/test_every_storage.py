"""One suite for every `Storage`."""

import inspect

import pytest

import hotrow as hr
from hotrow.distributed.storage import ShardedStorage
from hotrow.tables.storage.arrays import ArrayStorage
from hotrow.tables.storage.cached import CachedStorage
from hotrow.tables.storage.protocol import Storage
from tests.storage.checks import CHECKS, run


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("placement", ["arrays", "host store", "disk"])
class TestStorage:
    def test_in_one_process(self, check, placement, tmp_path):
        run(check, hr.nn.Embeddings, placement, tmp_path)

    def test_sharded(self, check, placement, tmp_path, two_ranks):
        two_ranks(run, check, hr.nn.ShardedEmbeddings, placement, tmp_path)


@pytest.mark.parametrize("kind", [ArrayStorage, CachedStorage, ShardedStorage])
def test_the_whole_protocol_is_implemented(kind):
    names = [name for name in vars(Storage) if not name.startswith("_")]
    assert len(names) > 20
    assert not [name for name in names if getattr(kind, name) is getattr(Storage, name)]


def test_the_module_has_every_method_of_the_tables_as_its_own():
    for name, member in vars(hr.Embeddings).items():
        if not name.startswith("_"):
            own = vars(hr.nn.Embeddings)[name]
            if inspect.isfunction(member):
                assert list(inspect.signature(own).parameters) == list(inspect.signature(member).parameters)
    assert "__getattr__" not in vars(hr.nn.Embeddings)
