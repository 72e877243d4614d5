"""Triton's cache on disk, with checksums. An entry that is damaged is compiled again.

Triton neither syncs its files nor checks them, and the driver takes a cubin without its length.
"""

import hashlib
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from triton.runtime.cache import FileCacheManager

_CHECKSUMS = "gputensor_crc32"


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    """An entry's list of files has one key more than Triton's own, which can still read it."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            listing = json.loads(Path(self.cache_dir, _listing_of(filename)).read_bytes())
            paths: dict[str, str] = listing["child_paths"]
            found = _checksums(paths)
            # Of an entry that plain Triton wrote, all that can be asked is that no file is empty.
            is_whole = (
                found == listing[_CHECKSUMS] if _CHECKSUMS in listing else all(found.values())
            )
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None
        return paths if is_whole else None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        listing = json.dumps({"child_paths": group, _CHECKSUMS: _checksums(group)})
        path: str = self.put(listing, _listing_of(filename))
        return path


def kept_beside(entry: str, inputs: bytes, make: Callable[[], bytes]) -> bytes:
    """What `make` gives for these inputs, kept in a folder that is named after a kernel's entry."""
    name = f"gputensor-{hashlib.sha256(inputs).hexdigest()[:32]}"
    with suppress(OSError):
        if name in (paths := CheckedCache(entry).get_group(name) or {}):
            return Path(paths[name]).read_bytes()
    made = make()
    with suppress(OSError):  # the cache is read-only or full
        cache = CheckedCache(entry)
        cache.put_group(name, {name: cache.put(made, name)})
    return made


def _listing_of(filename: str) -> str:
    return f"__grp__{filename}"


def _checksums(paths: dict[str, str]) -> dict[str, int]:
    return {name: zlib.crc32(Path(path).read_bytes()) for name, path in paths.items()}
