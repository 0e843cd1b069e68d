"""The append-only row store, on disk or in host memory."""

from hotrow.store.chunks import Chunk, Ids, Records
from hotrow.store.directory import MANIFEST, local_path, sync_path
from hotrow.store.manifest import Checkpoint, Json, damage
from hotrow.store.store import SMALLEST_SEGMENT, UNNAMED, Contents, Store
