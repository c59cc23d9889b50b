"""The skillq worker. `celery -A skillq_workers` finds the Celery application in the attribute `app`."""

from typing import Any


def __getattr__(name: str) -> Any:
    # The application is created on demand, because function processes import this package and do not need Celery.
    if name != "app":
        raise AttributeError(name)
    from skillq_workers.celery_app import get_default_app

    return get_default_app()
