"""The pytest plugin that provides the `skillq_client` fixture. pytest loads it through an entry point."""

import contextlib
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from skillq.client.sync_client import Client


@pytest.fixture(scope="session")
def skillq_client(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator["Client"]:
    """A client of a private Redis, worker and sandbox, with the skills of the project at or above pytest's root.

    SKILLQ_URL points to that Redis for the rest of the session, so the code under test submits there too.
    """
    from skillq.authoring.temporary_stack import open_private_client  # Every pytest run imports this module.
    from skillq.runtime.decorators import DJANGO_STATE_VARIABLE

    state_path = tmp_path_factory.mktemp("skillq") / "django-state"
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv(DJANGO_STATE_VARIABLE, str(state_path))
        client = stack.enter_context(open_private_client(_find_project_directory(pytestconfig.rootpath)))
        patch.delenv(DJANGO_STATE_VARIABLE)
        if _uses_pytest_django(pytestconfig):
            from django.core.signals import setting_changed

            writer = _DjangoStateWriter(state_path)
            pytestconfig.pluginmanager.register(writer)
            stack.callback(pytestconfig.pluginmanager.unregister, writer)
            setting_changed.connect(writer.write_settings)
            stack.callback(setting_changed.disconnect, writer.write_settings)
        assert client.redis_config is not None
        patch.delenv("SKILLQ_TOKEN", raising=False)
        patch.setenv("SKILLQ_URL", client.redis_config.display_url)
        patch.setenv("SKILLQ_PREFIX", client.redis_config.prefix)
        yield client


def pytest_sessionstart(session: pytest.Session) -> None:
    """Under pytest-django, forbid the project's default local stack, whose functions would use the real database."""
    if not _uses_pytest_django(session.config):
        return
    from skillq.local.stack import FORBIDDEN_REASON_VARIABLE

    patch = pytest.MonkeyPatch()
    patch.setenv(
        FORBIDDEN_REASON_VARIABLE,
        "Local mode is disabled under pytest-django, because its functions would use the project's real database. "
        "Add the `skillq_client` fixture to the test, and create other clients after that fixture has started.",
    )
    session.config.add_cleanup(patch.undo)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    """Make database tests that use `skillq_client` transactional, as `live_server` does, so that their rows commit."""
    if _uses_pytest_django(config):
        for item in items:
            fixture_names = getattr(item, "fixturenames", [])
            uses_database = "db" in fixture_names or item.get_closest_marker("django_db")
            if "skillq_client" in fixture_names and uses_database and _has_shared_test_database():
                marker = item.get_closest_marker("django_db") or pytest.mark.django_db.mark
                if not marker.args:  # The first positional argument is `transaction`.
                    item.add_marker(pytest.mark.django_db(**{**marker.kwargs, "transaction": True}), append=False)
    return (yield)


def _find_project_directory(root_directory: Path) -> Path:
    """Return the nearest directory at or above `root_directory` that has a skillq.toml or a `skills` directory."""
    for directory in (root_directory, *root_directory.parents):
        if (directory / "skillq.toml").exists() or (directory / "skills").is_dir():
            return directory
    return root_directory


def _uses_pytest_django(config: pytest.Config) -> bool:
    is_loaded = hasattr(config.option, "reuse_db")  # An option of pytest-django.
    return is_loaded and "django.conf" in sys.modules and sys.modules["django.conf"].settings.configured


def _has_shared_test_database() -> bool:
    """Return whether some test database is not in-memory SQLite, so that another process can connect to it."""
    from django.db import connections

    return any(
        connection.vendor != "sqlite"
        or not connection.creation.is_in_memory_db(connection.settings_dict["TEST"]["NAME"] or ":memory:")
        for connection in connections.all()
    )


class _DjangoStateWriter:
    """A pytest plugin that updates the state file wherever a test's database access or settings can change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.write()

    def write(self) -> None:
        from skillq.runtime import django_isolation

        self._databases = django_isolation.describe_databases()
        self.write_settings()

    def write_settings(self, **_: object) -> None:
        """Write the state without a query, because a setting can change in async code or in a transaction."""
        from skillq.runtime import django_isolation

        django_isolation.write_state(self._path, self._databases)

    def pytest_fixture_post_finalizer(self) -> None:
        self.write()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self) -> None:
        self.write()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self.write()
