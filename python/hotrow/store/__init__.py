"""The append-only row store, on disk or in host memory."""

from hotrow.store.manifest import Checkpoint
from hotrow.store.store import Store, StoreStats

__all__ = ["Checkpoint", "Store", "StoreStats"]
