"""Which publications belong to some tables. With no lock at the site, it is whoever made its newest version.

Before a version is written, the tables note its token, in their directory if they have one. So after a crash
they still know the newest version as theirs, while a copy of the directory loses its claim once either publishes.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hotrow.store import damage, sync_path

CLAIMS = "publications"
CLAIMED_TOKENS = 256  # so many writes may fail in a row, and any of them may still arrive


class Claim(NamedTuple):
    number: int
    tokens: list[str]
    url_digest: str  # and not the URL, which may hold a password


def _digest(url: str) -> str:
    return hashlib.sha256(url.rstrip("/").encode()).hexdigest()[:32]


class Claims:
    def __init__(self, directory: str | None) -> None:
        self._file, self._claims = Path(directory, CLAIMS) if directory else None, dict[str, Claim]()
        if self._file:
            try:
                with suppress(FileNotFoundError):
                    self._claims = {name: Claim(*its) for name, its in json.loads(self._file.read_bytes()).items()}
            except (ValueError, TypeError, AttributeError) as error:
                raise damage(
                    "the file is damaged; delete it, and publish with take_over=True", str(self._file)
                ) from error

    def owns(self, publication: str, token: str) -> bool:
        return publication in self._claims and token in self._claims[publication].tokens

    def last_at(self, url: str) -> tuple[str | None, int]:
        """The publication and the version that these tables last tried to write there."""
        found = ((name, its.number) for name, its in self._claims.items() if its.url_digest == _digest(url))
        return next(found, (None, 0))

    def note(self, url: str, publication: str, number: int, token: str) -> None:
        earlier = self._claims[publication].tokens if publication in self._claims else []
        self._claims = {name: its for name, its in self._claims.items() if its.url_digest != _digest(url)}
        self._claims[publication] = Claim(number, [token, *earlier][:CLAIMED_TOKENS], _digest(url))
        if self._file:
            (new := self._file.with_suffix(".new")).unlink(missing_ok=True)
            new.write_text(json.dumps(self._claims))
            sync_path(new)
            os.replace(new, self._file)
            sync_path(self._file.parent)
