"""Set up Django in function processes, and close stale database connections around each job, as around a request."""

import asyncio
import os
from collections.abc import Awaitable

import django
from asgiref.sync import sync_to_async
from django import db

from skillq.runtime.decorators import hooks


def setup_django(settings_module: str) -> None:
    """Initialize Django with `settings_module`, and register the hooks that manage its connections."""
    os.environ["DJANGO_SETTINGS_MODULE"] = settings_module
    django.setup()
    hooks["fork"].append(db.connections.close_all)  # Children must not share a connection that an import opened.
    hooks["before"].insert(0, _clean_up_connections)
    hooks["after"].append(_clean_up_connections)


def _clean_up_connections(*_: object) -> Awaitable[None] | None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        _clean_up_thread_connections()
        return None
    # The connections of async code belong to asgiref's worker thread.
    return sync_to_async(_clean_up_thread_connections)()


def _clean_up_thread_connections() -> None:
    db.reset_queries()
    db.close_old_connections()
