"""The hosts that a grant allows, and the one function that connects to them. The proxy and webhooks both use it."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

_IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_HOST_PATTERN = re.compile(r"\*|(\*\.)?[\w.:-]+")
_DEFAULT_PORTS = (80, 443)
_PORTS_BY_SCHEME = {"http": (80,), "https": (443,)}
_MAX_CONNECT_ATTEMPTS = 4
_NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST_NETWORK = ipaddress.ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS_NETWORK = ipaddress.ip_network("192.0.0.0/24")  # Some Python versions report it as global.


class HostDeniedError(Exception):
    """The allowlist does not permit a connection."""

    def __init__(self, private_address: str | None) -> None:
        super().__init__(private_address)
        self.private_address = private_address
        """The address of an allowed name that resolves only to private addresses. None if the name is not allowed."""


@dataclass(frozen=True)
class HostRule:
    host: str
    """A name, `*.name`, `*`, or an IP address."""
    ports: tuple[int, ...]

    @classmethod
    def from_pattern(cls, pattern: str) -> "HostRule":
        """Parse `[SCHEME://]HOST[:PORT]`. Raise ValueError if `pattern` has another form."""
        error = ValueError(
            f'"{pattern}" is not a host. Write example.com, *.example.com or 10.0.0.5:8080, with no path'
        )
        try:
            url = urlsplit(pattern.strip() if "://" in pattern else f"//{pattern.strip()}")
            host = normalize_host(url.hostname or "")
            port = url.port
        except ValueError:
            raise error from None
        # A path would suggest a restriction that the proxy cannot enforce.
        if url.path.strip("/") or url.query or "@" in url.netloc or not _HOST_PATTERN.fullmatch(host):
            raise error
        return cls(host=host, ports=(port,) if port else _PORTS_BY_SCHEME.get(url.scheme, _DEFAULT_PORTS))

    def matches_host(self, host: str, port: int) -> bool:
        matches_wildcard = self.host.startswith("*") and host.endswith(self.host[1:])
        return (host == self.host or matches_wildcard) and port in self.ports


class Allowlist:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._rules = [HostRule.from_pattern(pattern) for pattern in patterns]

    def allows_name(self, host: str, port: int) -> bool:
        """Return whether a rule matches `host` and `port`, without a DNS lookup."""
        return any(rule.matches_host(normalize_host(host), port) for rule in self._rules)

    def allows_address(self, address: str, port: int) -> bool:
        """Return whether an allowed name may resolve to `address`. A private address needs a rule of its own."""
        is_listed = any(rule.host == normalize_host(address) and port in rule.ports for rule in self._rules)
        return is_listed or is_public_address(ipaddress.ip_address(address))


def connect_to_allowed_host(allowlist: Allowlist, host: str, port: int, timeout_s: float) -> socket.socket:
    """Open a TCP connection to `host` and `port`, waiting up to `timeout_s` for each address that is tried.

    The name is checked before it is resolved, so a denied name never reaches DNS. It is resolved once, and the
    connection goes to an address that was checked, so a DNS answer that changes cannot redirect it.

    Raises HostDeniedError, socket.gaierror or ValueError for a name that does not resolve, or another OSError.
    """
    if not allowlist.allows_name(host, port):
        raise HostDeniedError(private_address=None)
    addresses = [str(sockaddr[0]) for *_, sockaddr in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    allowed_addresses = [address for address in addresses if allowlist.allows_address(address, port)]
    if not allowed_addresses:
        raise HostDeniedError(private_address=addresses[0])
    *first_addresses, last_address = allowed_addresses[:_MAX_CONNECT_ATTEMPTS]
    for address in first_addresses:
        with contextlib.suppress(OSError):
            return socket.create_connection((address, port), timeout_s)
    return socket.create_connection((last_address, port), timeout_s)


def normalize_host(host: str) -> str:
    """Return the canonical form of an IP address or a host name. Raise ValueError if `host` is neither."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host.removesuffix(".").encode("idna").decode().lower()


def is_public_address(address: _IpAddress) -> bool:
    """Return whether `address` is globally routable. An IPv6 address that embeds an IPv4 address counts as that one."""
    if isinstance(address, ipaddress.IPv4Address):
        return address.is_global and not address.is_multicast and address not in _PROTOCOL_ASSIGNMENTS_NETWORK
    nat64_address = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64_NETWORK else None
    if embedded_address := address.ipv4_mapped or address.sixtofour or nat64_address:
        return is_public_address(embedded_address)
    return address in _GLOBAL_UNICAST_NETWORK and address.is_global
