"""Reading descriptions that may be damaged: a store's manifest, and a publication's versions."""

import errno
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from hotrow.cpu.store.checksum import crc32c

Json = dict[str, Any]
Result = TypeVar("Result")


def damage(what: str, path: str) -> OSError:
    return OSError(errno.EBADMSG, what, path)


@contextmanager
def parsing(what: str, path: str) -> Iterator[None]:
    """Whatever a wrong field makes the block raise is reported as damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, AttributeError, RecursionError) as error:
        raise damage(f"{what} is malformed ({error!r})", path) from error


def typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def integer(value: Any, low: int = 0, end: int = 1 << 62) -> int:
    if not low <= typed(value, int) < end:
        raise ValueError(f"{value} is out of range")
    return value


def matching(pattern: str | re.Pattern[str], name: Any) -> str:
    if not re.fullmatch(pattern, name):
        raise ValueError("a name has the wrong form")
    return name


class JsonFormat(NamedTuple):
    """A first line with the `magic` word, the format version and the checksum of the rest, which is JSON."""

    what: str
    magic: bytes
    version: int  # the newest

    def encode(self, fields: Json) -> bytes:
        body = json.dumps(fields, default=vars, separators=(",", ":")).encode() + b"\n"
        return b"%s %d %08x\n" % (self.magic, self.version, crc32c(body)) + body

    def decode(self, data: bytes, path: str, parse: Callable[[Json, int], Result]) -> Result:
        """`parse` gets the fields and their format version."""
        first_line, _, body = data.partition(b"\n")
        header = re.fullmatch(self.magic + b" ([1-9][0-9]{0,8}) (.*)", first_line)
        if header and (version := int(header[1])) > self.version:
            message = f"{self.what} has format version {version}, and this release of hotrow reads up to {self.version}"
            raise OSError(errno.ENOTSUP, message, path)
        if not header or header[2] != b"%08x" % crc32c(body):
            raise damage(f"{self.what} is damaged", path)
        with parsing(self.what, path):
            return parse(json.loads(body), version)
