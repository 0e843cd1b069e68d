"""The append-only row store, on disk or in host memory."""

from hotrow.store.chunks import Chunk, Ids, Records
from hotrow.store.directory import MANIFEST
from hotrow.store.manifest import Checkpoint
from hotrow.store.parsing import Json, damage
from hotrow.store.paths import local_path, make_directory, sync_path
from hotrow.store.store import SMALLEST_SEGMENT, UNNAMED, Contents, Store
