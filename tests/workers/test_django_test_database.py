"""Under `skillq_client`, Django functions use the test's databases and settings, and never the project's own."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest

from tests.harness.cluster import write_files
from tests.harness.processes import build_clean_environment

PROJECT = {
    "skillq.toml": 'modules = ["shop"]',
    "manage.py": 'os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config")',
    "pytest.ini": "[pytest]\npythonpath = .",
    "config.py": """
        ENGINE = "django.db.backends.sqlite3"
        DATABASES = {
            "default": {"ENGINE": ENGINE, "NAME": "real.sqlite3", "TEST": {"NAME": "test.sqlite3"}, "CONN_MAX_AGE": 60},
            "memory": {"ENGINE": ENGINE, "NAME": "real.sqlite3", "TEST": {"DEPENDENCIES": []}},
            "undeclared": {"ENGINE": ENGINE, "NAME": "real.sqlite3"},
        }
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
    """,
    "shop.py": """
        import skillq
        from django.conf import settings
        from django.contrib.auth.models import Group
        from django.db import connections

        @skillq.skill
        def delete_groups(alias: str = "default"):
            with connections[alias].cursor() as cursor:
                return cursor.execute("DELETE FROM auth_group").rowcount

        @skillq.skill
        async def count_groups(): return await Group.objects.acount()

        @skillq.skill
        def get_setting(name: str): return getattr(settings, name)
    """,
}

WITH_PYTEST_DJANGO = """
    import pytest
    from django.contrib.auth.models import Group
    from django.test import TestCase

    @pytest.fixture
    def group_count(db, skillq_client):
        Group.objects.create(name="a")
        return skillq_client.run("count_groups").data

    @pytest.mark.parametrize("mark", [pytest.param(0, marks=pytest.mark.django_db(transaction=t)) for t in (False, True)])
    def test_marked(skillq_client, mark):
        Group.objects.bulk_create([Group(name="a"), Group(name="b")])
        assert skillq_client.run("delete_groups").data == 2
        assert Group.objects.count() == 0
        assert "no access" in skillq_client.run("delete_groups", {"alias": "undeclared"}).error.message

    def test_fixture(group_count):
        assert group_count == 1

    def test_unmarked(skillq_client):
        assert "django_db" in skillq_client.run("delete_groups").error.message

    @pytest.mark.django_db(databases=["default", "memory"])
    def test_memory(skillq_client):
        assert '["TEST"]' in skillq_client.run("delete_groups", {"alias": "memory"}).error.message

    @pytest.mark.usefixtures("skillq_client")
    class TestInTransaction(TestCase):
        def test_rejected(self):
            import skillq
            with skillq.Client() as client:
                assert "TransactionTestCase" in client.run("delete_groups").error.message

    def test_settings(skillq_client, settings):
        assert "locmem" in skillq_client.run("get_setting", {"name": "EMAIL_BACKEND"}).data
        for directory in ("a", "b"):
            settings.MEDIA_ROOT = directory
            assert skillq_client.run("get_setting", {"name": "MEDIA_ROOT"}).data == directory
"""

WITHOUT_FIXTURE = """
    import pathlib, pytest, skillq

    @pytest.mark.django_db
    def test_rejected():
        with skillq.Client() as client:
            assert "skillq_client" in client.run("delete_groups").error.message
        assert not pathlib.Path(".skillq").exists()
"""

WITHOUT_PYTEST_DJANGO = """
    def test_rejected(skillq_client):
        assert "pytest-django" in skillq_client.run("delete_groups").error.message
        assert "locmem" in skillq_client.run("get_setting", {"name": "EMAIL_BACKEND"}).data
"""


@pytest.mark.parametrize(
    ("tests", "options"),
    [
        pytest.param(WITH_PYTEST_DJANGO, ["--ds=config"], id="pytest-django"),
        pytest.param(WITH_PYTEST_DJANGO, ["--ds=config", "-n1"], id="xdist"),
        pytest.param(WITHOUT_FIXTURE, ["--ds=config"], id="no-fixture"),
        pytest.param(WITHOUT_PYTEST_DJANGO, ["-p", "no:django"], id="plain"),
    ],
)
def test_functions_never_use_the_real_database(tmp_path, tests, options):
    write_files(tmp_path, PROJECT | {"test_shop.py": tests})
    with contextlib.closing(sqlite3.connect(tmp_path / "real.sqlite3")) as database:
        database.executescript("CREATE TABLE auth_group (name); INSERT INTO auth_group VALUES ('real')")
        command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/temp", *options]
        completed = subprocess.run(command, cwd=tmp_path, env=build_clean_environment(), capture_output=True, text=True)
        assert database.execute("SELECT name FROM auth_group").fetchall() == [("real",)]
    assert completed.returncode == 0, completed.stdout
