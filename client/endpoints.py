"""Where the servers are, and what it takes to talk to them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from isotrope.client.errors import InvalidInputError

_URL = re.compile(
    r"(?:(?P<protocol>grpc|http)(?P<secure>s?)://)?"
    r"(?P<host>[\w.-]+|\[[\da-f:]+\])(?::(?P<port>\d{1,5}))?(?P<path>(?:/[\w.~%-]+)*)/?",
    re.ASCII | re.IGNORECASE,
)
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[a-z0-9_.-]+"), re.compile(r"[ -~]*")


@dataclass(frozen=True)
class Tls:
    """PEM files. With no `ca`, the usual public authorities are trusted."""

    ca: str | Path | None = None
    certificate: str | Path | None = None  # the client's own, with its `key`
    key: str | Path | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise InvalidInputError("a client certificate and its key go together")


@dataclass(frozen=True)
class Endpoint:
    url: str
    protocol: str  # "grpc" or "http"
    address: str  # host:port
    path: str  # that a proxy puts before Triton's own
    tls: Tls | None
    headers: dict[str, str] = field(repr=False)


def parse_endpoints(
    urls: str | Sequence[str], tls: Tls | None, headers: Mapping[str, str]
) -> list[Endpoint]:
    listed = urls.split(",") if isinstance(urls, str) else urls
    if not listed:
        raise InvalidInputError("url names no server")
    lowered = {name.lower(): value for name, value in headers.items()}
    for name, value in lowered.items():
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise InvalidInputError(f"the header {name[:20]!r} must be one line of plain ASCII")
    return [_parse(url.strip(), tls, lowered) for url in listed]


def _parse(url: str, tls: Tls | None, headers: dict[str, str]) -> Endpoint:
    if "@" in url:  # not repeated, since it holds a password
        raise InvalidInputError("a URL cannot hold a user or password; pass them as headers")
    parts = _URL.fullmatch(url)
    protocol = (parts and (parts["protocol"] or "grpc").lower()) or ""
    if not parts or (protocol == "grpc" and (parts["path"] or not parts["port"])):
        raise InvalidInputError(
            f"the URL {url!r} must be a gRPC host:port, as in 127.0.0.1:8001, "
            "or start with grpcs://, http:// or https://"
        )
    if tls and parts["protocol"] and not parts["secure"]:
        raise InvalidInputError(f"{url} is not encrypted, so TLS settings do not apply to it")
    tls = tls or (Tls() if parts["secure"] else None)
    address = f"{parts['host']}:{parts['port'] or (443 if tls else 80)}"
    return Endpoint(url, protocol, address, parts["path"], tls, headers)
