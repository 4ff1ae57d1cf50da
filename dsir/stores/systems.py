"""From a URL to the file system that serves it."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from dsir.errors import DsirError

_URL = re.compile(r"[a-z][a-z0-9+]+://")
_CHECKSUMS = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest")
_TIMES = ("LastModified", "Last-Modified", "last_modified", "mtime", "created")
# fsspec takes any :: for a chain of file systems, but it is one only before another protocol.
_LITERAL_COLONS = re.compile(r"::(?![a-z][a-z0-9+]+://)")
_STAND_IN = "\0"

PARALLEL_REQUESTS = 32


class Object(NamedTuple):
    size: int
    version: str  # changes with the contents; empty if the store tells nothing of the kind

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Object":
        if info["size"] is None:
            raise DsirError(f"{info['name']} has no size that its server will tell. Download it first.")
        version = next((info[key] for key in (*_CHECKSUMS, *_TIMES) if info.get(key)), "")
        if isinstance(version, datetime):  # a store may list as a number what it describes as a time
            version = version.timestamp()
        return cls(info["size"], str(version).strip('"'))


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def is_http(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def without_query(name: str) -> str:
    """A path or URL, less what follows the path in an HTTP address, such as ?download=true."""
    return re.split("[?#]", name, maxsplit=1)[0] if is_http(name) else name


def system_of(url: str) -> tuple[Any, str]:
    """The file system, and its own name for the URL."""
    import fsspec

    try:
        system, path = fsspec.url_to_fs(_LITERAL_COLONS.sub(_STAND_IN, url))
    except ImportError as error:
        fix = "In dsir's folder, run: pip install '.[s3]'" if url.startswith("s3") else f"{error}."
        raise DsirError(f"{url} needs a package that is not installed. {fix}") from None
    except ValueError as error:
        raise DsirError(f"{url}: {error}. Check the address.") from None
    return system, path.replace(_STAND_IN, "::")
