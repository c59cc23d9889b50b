"""Every operation that a caller can request, with its authorization. The clients and the servers build on it."""

from skillq.service.base import ServiceCache
from skillq.service.protocol import JobRequest, SearchQuery, ServiceProtocol
from skillq.service.service import Service

__all__ = ["JobRequest", "SearchQuery", "Service", "ServiceCache", "ServiceProtocol"]
