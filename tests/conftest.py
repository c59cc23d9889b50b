import contextlib
import itertools
import re
from pathlib import Path
from unittest import mock

import httpx2
import hypothesis
import pytest

import skillq
from skillq.jobs import control, maintenance
from skillq.results import OPEN_STATUSES
from tests.harness import Cluster, Process, RedisServer

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

FUNCTIONS = Path(__file__).parent / "functions.py"
SLOWEST_FILES = (
    "test_http",
    "test_deployment",
    "test_endurance",
    "test_celery",
    "test_redis",
    "test_faults",
    "test_separate_hosts",
)


# In these directories, a test that uses none of SERVICE_FIXTURES is a unit test: `scripts/test -m unit`.
UNIT_TEST_DIRECTORIES = {"analytics", "auth", "expressions", "gateway", "loaders", "releases", "tables", "workflows"}
SERVICE_FIXTURES = {"redis_server", "client_per_transport"}
# These files have tests that start services without a fixture.
SELF_STARTING_FILES = {"test_authoring", "test_templates", "test_workflows"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the unit tests, and run the slowest files first, because xdist assigns files in order."""
    for item in items:
        needs_service = item.path.stem in SELF_STARTING_FILES or not SERVICE_FIXTURES.isdisjoint(item.fixturenames)
        if item.path.parent.name in UNIT_TEST_DIRECTORIES and not needs_service:
            item.add_marker(pytest.mark.unit)
    items.sort(key=lambda item: (*SLOWEST_FILES, item.path.stem).index(item.path.stem))


@pytest.fixture(autouse=True)
def forbid_services_in_unit_tests(request):
    if not request.node.get_closest_marker("unit"):
        yield
        return
    with mock.patch.object(Process, "__init__", side_effect=AssertionError("A unit test must not start a service.")):
        yield


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


def finish_jobs_and_find_leaked_keys(cluster):
    """Cancel open jobs, expire all leases, and return the keys that then have no expiry."""
    client, redis = cluster.client, cluster.server.client
    open_jobs = [job.job_id for status in OPEN_STATUSES for job in client.jobs(status=status, limit=None)]
    client.run_operation(control.apply_decisions("cancel", open_jobs))
    client.run_operation(maintenance.process_due_timers(lease_s=8))
    redis.hset(cluster.get_key("watch"), "grace", 0)
    for token in redis.zrange(cluster.get_key("leases"), 0, -1):
        redis.zadd(cluster.get_key("leases"), {token: 0})
    while client.run_operation(maintenance.process_due_timers(lease_s=8)).has_more_due:
        pass
    client.close()
    return cluster.find_leaked_keys()


@pytest.fixture
def cluster(tmp_path, redis_server):
    """A cluster without workers."""
    with Cluster(tmp_path / "project", redis_server) as cluster:
        cluster.write_config(functions=FUNCTIONS)
        yield cluster
    assert finish_jobs_and_find_leaked_keys(cluster) == []


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory, redis_server):
    """Shared by many tests: one worker with two slots, the starter skills, and tests/functions.py."""
    with Cluster(tmp_path_factory.mktemp("live"), redis_server) as cluster:
        cluster.write_config('[config."probe*"]\ncolour = "red"\n[config.probe]\nsize = 3\n', functions=FUNCTIONS)
        cluster.client.publish("starters")
        cluster.main_worker = cluster.start_worker(HOST_SECRET="do-not-leak")
        yield cluster
    assert finish_jobs_and_find_leaked_keys(cluster) == []
    assert "Traceback" not in cluster.main_worker.log


@pytest.fixture
def client(shared_cluster):
    return shared_cluster.client


@pytest.fixture(scope="session")
def http_cluster(shared_cluster):
    """`shared_cluster` with `skillq serve` running."""
    shared_cluster.start_server()
    yield shared_cluster
    assert "Traceback" not in shared_cluster.http_server.log


@pytest.fixture
def make_token_client(http_cluster):
    """Return a function that creates an HTTP client with a new token, by default for a new project."""
    with contextlib.ExitStack() as stack:

        def create_client(project=None, **limits):
            token = http_cluster.create_token(project, **limits)
            client = stack.enter_context(skillq.Client(http_cluster.http_url, token=token))
            client.token, client.environment = token, {"SKILLQ_URL": http_cluster.http_url, "SKILLQ_TOKEN": token}
            headers = {"Authorization": f"Bearer {token}"}
            client.http = stack.enter_context(
                httpx2.Client(base_url=http_cluster.http_url, headers=headers, trust_env=False, timeout=60)
            )
            return client

        yield create_client


@pytest.fixture(params=["redis", "http"])
def client_per_transport(request, shared_cluster):
    """A client over each transport."""
    shared_cluster.client.environment = {}
    return (
        shared_cluster.client
        if request.param == "redis"
        else request.getfixturevalue("make_token_client")(rights=["approve", "publish"])
    )


@pytest.fixture
def publish_workflow(shared_cluster, request):
    """Return a function that publishes workflow YAML under a name unique to the test."""
    numbers = itertools.count()
    stem = re.sub(r"\W", "-", request.node.name)[:100]
    return lambda text: shared_cluster.add_workflow(f"w{next(numbers)}-{stem}", text)


@pytest.fixture
def run_in_sandbox(shared_cluster, request):
    """Return a function that publishes and runs a skill whose `run` has the given body."""

    def run(body, limits=None, files=None, input=None, **fields):
        name = "s-" + "".join(char if char.isalnum() else "-" for char in request.node.name)[:100]
        lines = "".join(f"    {line}\n" for line in body.splitlines())
        code = f"import json, os, subprocess, sys, time\nimport skillq\ndef run(**given):\n{lines}"
        shared_cluster.add_skill(name, code, limits=limits or {}, **fields)
        return shared_cluster.client.run(name, input, files=files, timeout=60)

    return run
