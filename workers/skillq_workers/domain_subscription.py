"""The set of domains from which a worker claims jobs."""

import threading
from collections.abc import Callable, Iterable


class DomainSubscription:
    def __init__(self, selected_domains: set[str] | None, on_change: Callable[[], None]) -> None:
        """If `selected_domains` is None, the worker serves every domain, including those that are published later."""
        self.follows_catalog = selected_domains is None
        self._added_domains = selected_domains or set()
        self._removed_domains: set[str] = set()
        self._on_change = on_change
        self._lock = threading.Lock()
        self.current = tuple(sorted(self._added_domains))

    @property
    def is_paused(self) -> bool:
        """Whether the operator has removed all domains."""
        return bool(self._removed_domains and not self.current)

    def add_published_domains(self, domains: set[str]) -> None:
        """Serve `domains`, except those that the operator has removed."""
        self._update_current(domains)

    def add_domain(self, domain: str) -> None:
        self._removed_domains.discard(domain)
        self._update_current([domain])

    def remove_domain(self, domain: str) -> None:
        self._removed_domains.add(domain)
        self._update_current([])

    def _update_current(self, new_domains: Iterable[str]) -> None:
        with self._lock:
            previous = self.current
            self._added_domains.update(new_domains)
            self.current = tuple(sorted(self._added_domains - self._removed_domains))
        if self.current != previous:
            self._on_change()
