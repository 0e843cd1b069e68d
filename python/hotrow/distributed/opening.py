"""Makes or resumes sharded tables, on all ranks together."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import device_name
from hotrow.distributed.arrays import ShardArrays
from hotrow.distributed.catalog import Catalog
from hotrow.distributed.channel import Channel
from hotrow.distributed.host_messages import HostMessages
from hotrow.distributed.partition import Partition, choose_table_owners
from hotrow.distributed.router import Router
from hotrow.distributed.storage import ShardedStorage
from hotrow.distributed.transport import transports_of
from hotrow.ops.bounds import check_mode
from hotrow.spec import Layout, Optimizer, Table
from hotrow.store import MANIFEST, Store, local_path
from hotrow.tables import schema
from hotrow.tables.embeddings import Embeddings, Path, over_storage
from hotrow.tables.io.copies import extent, shard_path
from hotrow.tables.storage.cache_planning import cache_budget
from hotrow.tables.storage.cached import CachedStorage
from hotrow.tables.storage.local import LocalStorage


def _require_alike(channel: Channel, layout: Layout, choices: dict[str, Any]) -> None:
    described = schema.describe(layout) | {"seed": layout.seed}
    described["tables"] = hashlib.sha256(json.dumps(described["tables"]).encode()).hexdigest()
    first, *others = channel.gather("the constructor", lambda: described | choices)
    for rank, other in enumerate(others, 1):
        if differences := [name for name in first if other[name] != first[name]]:
            raise ValueError(f"ranks 0 and {rank} differ in their {', '.join(differences)}; these must be alike")


def _stored_owners(path: str | None, ranks: int, sharding: str) -> dict[str, int]:
    """A table stays with its owners, whatever is added later. Version 1 had no additions, and does not list them."""
    if path is None or not os.path.exists(os.path.join(path, MANIFEST)):
        return {}
    with Store.without_rows(path) as store:
        layout = schema.interpret(store)
        return store.schema.get("owners") or _by_name(layout, choose_table_owners(layout, ranks, sharding))


def _by_name(layout: Layout, owners: Array) -> dict[str, int]:
    return dict(zip((table.name for table in layout.tables), owners.tolist(), strict=True))


def _router(shard: LocalStorage, partition: Partition, group: Any, channel: Channel, user: int) -> Router:
    if shard.layout.device == "cpu":
        transports = transports_of(group)
        ahead = Channel(transports.prefetch, user)
        return Router(shard, partition, HostMessages(shard, partition), transports.prefetcher, channel, ahead)
    from hotrow.distributed.device_messages import AtOnce, DeviceMessages  # which imports the CUDA back end

    return Router(shard, partition, DeviceMessages(shard, partition, group), AtOnce(), channel, channel)


def sharded_embeddings(
    tables: Iterable[Table],
    optimizer: Optimizer | None,
    group: Any,
    *,
    path: Path | None = None,
    sharding: str = "auto",
    cache_bytes: int | None = None,
    seed: int = 0,
    bounds_check: str = "fatal",
    device: Any = "cpu",
    read_only: bool = False,
    **unknown: Any,
) -> Embeddings:
    transports = transports_of(group)
    channel = Channel(transports.caller, user := next(transports.users))
    with channel.failing_together():  # before the catalog makes a directory
        if unknown:
            raise TypeError(f"sharded tables have no options {sorted(unknown)}")
        layout, path = Layout(tables, optimizer, seed, device_name(device)), None if path is None else local_path(path)
        owners = _by_name(layout, choose_table_owners(layout, channel.count, sharding))
        cache_budget(cache_bytes)
        check_mode("bounds_check", bounds_check)
    cached = path is not None or cache_bytes is not None
    choices = {"sharding": sharding, "use of a path": path is not None, "read_only": bool(read_only)}
    _require_alike(channel, layout, choices | {"use of a cache": cached, "use of a GPU": layout.device != "cpu"})
    with ExitStack() as on_failure:
        on_failure.callback((catalog := Catalog(channel, path, sharding, bool(path) and read_only)).close)
        own_path = path and shard_path(path, channel.rank)
        if catalog.current:
            for stored in channel.gather("the constructor", lambda: _stored_owners(own_path, channel.count, sharding)):
                owners |= stored
        partition = Partition(np.array([owners[table.name] for table in layout.tables]), channel.rank, channel.count)
        with channel.together("the constructor"):
            shard: LocalStorage = (
                CachedStorage.open(layout, own_path, cache_bytes, read_only)
                if cached
                else ShardArrays(layout, read_only, partition)
            )
            on_failure.callback(shard.close)
            if path:
                shard.store.schema |= {"owners": owners}
        router = _router(shard, partition, group, channel, user)
        storage = ShardedStorage(shard, partition, router, catalog)
        on_failure.pop_all()
    return over_storage(storage, bounds_check)


def read_description(path: Path, group: Any) -> tuple[Layout, str]:
    """The tables that as many ranks left at `path`, and their `sharding`."""
    channel = Channel(transports_of(group).caller, 0)

    def describe() -> list[Any]:
        with Store.without_rows(local_path(path)) as catalog:
            if "ranks" not in catalog.schema:
                raise ValueError(f"{path} holds unsharded tables; make sharded ones and call load(path)")
            return [catalog.schema["ranks"], catalog.schema["sharding"]]

    ranks, sharding = channel.from_first("open()", describe)
    with channel.together("open()"):
        if ranks != channel.count:
            raise ValueError(f"{path} holds tables for {ranks} ranks, not {channel.count}; see load(path)")
        own = schema.read_layout(shard_path(local_path(path), channel.rank))
    described = channel.gather("open()", lambda: (schema.describe(own), own.seed))
    return max((schema.to_layout(*each) for each in described), key=extent), sharding
