"""Give function jobs the databases and settings of the test that is running, and never the project's own.

The pytest process keeps a state file current (`write_state`), and the function processes follow it (`isolate_django`).
A function can connect to a database only while the test can, and only with the test's connection settings.
"""

import contextlib
import pickle
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.test.utils import override_settings

from skillq.errors import SkillError
from skillq.runtime.decorators import hooks

_PROCESS_SETTINGS = {"DATABASES", "INSTALLED_APPS", "SETTINGS_MODULE"}
_NO_TEST_DATABASE = "there is no test database. Install pytest-django, and set DJANGO_SETTINGS_MODULE for it."


def describe_databases() -> dict[str, dict[str, Any] | str]:
    """Return, for each database alias, the test's connection settings or the reason why functions must not connect."""
    return {connection.alias: _describe_database(connection) for connection in connections.all()}


def write_state(path: Path, databases: dict[str, dict[str, Any] | str]) -> None:
    """Atomically replace the state file at `path` with `databases` and the Django settings that can be pickled."""
    pickled_settings = {}
    for name in dir(settings):
        if name.isupper() and name not in _PROCESS_SETTINGS:
            with contextlib.suppress(Exception):  # A lambda or a mock cannot be pickled.
                pickled_settings[name] = pickle.dumps(getattr(settings._wrapped, name))
    new_path = path.with_suffix(".new")
    new_path.write_bytes(pickle.dumps((databases, pickled_settings)))
    new_path.replace(path)


def _describe_database(connection: Any) -> dict[str, Any] | str:
    """Return the connection settings for functions, or the reason why they must not connect."""
    try:
        connection.cursor().close()
    except Exception:  # pytest-django blocks every database that the test has not declared.
        return f'the test has no access to it. Mark the test with django_db(databases=["{connection.alias}"]).'
    if connection.vendor == "sqlite" and connection.is_in_memory_db():
        return (
            "the test database is in the memory of the pytest process. Give it a file: "
            f'DATABASES["{connection.alias}"]["TEST"] = {{"NAME": BASE_DIR / "test.sqlite3"}}.'
        )
    if connection.in_atomic_block:
        return (
            "the test runs in a transaction, whose rows another process cannot see. "
            "Use django_db(transaction=True) or TransactionTestCase."
        )
    # A connection that outlives its job would keep the test database from being dropped.
    options = {name: value for name, value in connection.settings_dict["OPTIONS"].items() if name != "pool"}
    return {**connection.settings_dict, "CONN_MAX_AGE": 0, "OPTIONS": options}


def isolate_django(path: Path) -> None:
    """Make this process follow the state file at `path`. Call this before any code of the project is imported."""
    connect = BaseDatabaseWrapper.connect
    override = contextlib.ExitStack()
    applied_settings: dict[str, bytes] = {}

    def connect_to_test_database(connection: Any) -> None:
        database = _read_state(path)[0].get(connection.alias, _NO_TEST_DATABASE)
        if isinstance(database, dict) and database["ENGINE"] != connection.settings_dict["ENGINE"]:
            database = "the test uses another ENGINE. Set DJANGO_SETTINGS_MODULE to the settings of the tests."
        if isinstance(database, str):
            message = f'A function under test cannot use the database "{connection.alias}": {database}'
            raise SkillError("FORBIDDEN", message, retryable=False)
        connection.settings_dict.update(database)
        connect(connection)

    def apply_test_settings(*_: object) -> None:
        nonlocal applied_settings
        pickled_settings = _read_state(path)[1]
        if pickled_settings == applied_settings or not settings.configured:
            return
        override.close()
        changed_settings = {}
        for name, pickled in pickled_settings.items():
            with contextlib.suppress(ImportError, AttributeError):  # Its class is in a test module.
                value = pickle.loads(pickled)
                if not hasattr(settings._wrapped, name) or value != getattr(settings._wrapped, name):
                    changed_settings[name] = value
        override.enter_context(override_settings(**changed_settings))
        applied_settings = pickled_settings

    BaseDatabaseWrapper.connect = connect_to_test_database
    hooks["start"].append(apply_test_settings)
    hooks["before"].append(apply_test_settings)


def _read_state(path: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    if not path.exists():  # pytest-django is not in use.
        return {}, {"EMAIL_BACKEND": pickle.dumps("django.core.mail.backends.locmem.EmailBackend")}
    state: tuple[dict[str, Any], dict[str, bytes]] = pickle.loads(path.read_bytes())
    return state
