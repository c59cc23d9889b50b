"""Every client method treats an edge value alike over Redis and HTTP, blocking and async."""

import asyncio
import inspect
import math
import uuid
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx2
import pytest

import skillq
from skillq.client.async_client import AsyncJob
from skillq.client.sync_client import Job
from tests.harness import Cluster, write_skill

NUMBERS = [0, None, -1, 1, 1.5, True, 10**30, math.inf, math.nan, "1"]
TEXTS = ["", None, 0, " ", "..", "a/b?c#d%2F,e", "é😀\n", "\x00", "\ud800", "x" * 100_000]
TIMES = [None, 0, timedelta(0), timedelta(-1), timedelta.max, datetime.min, datetime.max.replace(tzinfo=UTC), ""]
VALUES = [None, 0, "", [], {}, {"a": 10**30}, {"a": -0.0}, {"a": math.nan}, {"a": "\ud800"}, {"": "\x00"}]
LISTS = [[], None, "", [""], ["a,b"], ["\ud800"], ["x" * 100_000], [0]]
FILTERS = {"limit": NUMBERS, "since": TIMES, "until": TIMES}
FILTERS |= dict.fromkeys(["status", "domain", "code", "project", "parent"], TEXTS)
OPTIONS = {"priority": NUMBERS, "delay": NUMBERS + TIMES, "start_by": [-1, 10**30], "context": VALUES}
OPTIONS |= {"input": VALUES, "webhook": TEXTS}
SINGLE_OPTIONS = {"rounds": NUMBERS, "files": [None, {}, [], {"": b""}, {"a": ""}, {"a": None}]}
SINGLE_OPTIONS |= dict.fromkeys(["idempotency_key", "content_key", "request", "trace"], TEXTS)
WORKFLOW = {"workflow": "w", "steps": [{"id": "a", "skill": "parked"}]}
TIMEOUTS = [0, -1, math.nan, "1"]
SKILL_ONLY = ({"skill": "parked"}, {"skill": TEXTS})

# For each method: its ordinary arguments, and the edge values of each parameter.
CLIENT_CASES = {
    "run": ({"skill": "done"}, {"skill": TEXTS, "timeout": [None, 10**30, math.inf, math.nan, "1"]}),
    "submit": ({"skill": "parked", "request": "words"}, {"skill": TEXTS, **OPTIONS, **SINGLE_OPTIONS}),
    "run_script": (
        {"skill": "parked", "script": "a.py", "timeout": 0},
        {"script": TEXTS, "args": [value for value in LISTS if value is not None], "stdin": TEXTS, "timeout": TIMEOUTS},
    ),
    "run_workflow": ({"definition": WORKFLOW, "timeout": 0}, {"definition": VALUES[1:]}),
    "submit_workflow": ({"definition": WORKFLOW}, {"definition": TEXTS + VALUES}),
    "map": (
        {"skill": "done", "inputs": [{}]},
        {"skill": TEXTS, "inputs": [[], VALUES], "window": NUMBERS, "timeout": TIMEOUTS, "webhook": TEXTS},
    ),
    "jobs": ({"skill": "failed"}, {"skill": TEXTS[2:], **FILTERS}),
    "retry_failed": ({"skill": "failed", "status": "cancelled"}, {"skill": TEXTS[2:], **FILTERS}),
    "job": ({}, {"job_id": TEXTS}),
    "trace": ({}, {"trace_or_job_id": TEXTS}),
    "schedule": (
        {"name": "a", "skill": "parked", "cron": "@yearly"},
        {"input": VALUES, "context": VALUES, "priority": NUMBERS}
        | dict.fromkeys(["name", "skill", "cron", "timezone"], TEXTS),
    ),
    "unschedule": ({}, {"name": TEXTS}),
    "publish": ({"dry_run": True}, {"namespace": TEXTS, "canary": NUMBERS, "prune": [None, 0, ""]}),
    "rollback": ({"skill": "parked"}, {"skill": TEXTS, "to": TEXTS, "reason": TEXTS}),
    "confirm": ({"request": "words"}, {"request": TEXTS, "skills": [[], ["parked"] * 21, *([t] for t in TEXTS)]}),
    "search": ({"query": "parked"}, {"query": TEXTS, "limit": NUMBERS, "tags": LISTS, "domains": LISTS}),
    "tools": ({}, dict.fromkeys(["skills", "tags", "domains"], LISTS)),
    "run_tool_calls": ({}, {"timeout": TIMEOUTS, "context": VALUES}),
    "skill": ({}, {"name": TEXTS}),
    "read_resource": ({"skill": "parked", "path": "SKILL.md"}, {"skill": TEXTS, "path": TEXTS}),
    **dict.fromkeys(["history", "promote", "suggest", "instructions", "resources"], SKILL_ONLY),
}
JOB_CASES = {
    "result": ({}, {"timeout": TIMEOUTS}),
    "follow": ({}, {"timeout": TIMEOUTS}),
    "cancel": ({}, {"reason": TEXTS}),
    "approve": ({}, {"by": TEXTS}),
    "reject": ({}, {"reason": TEXTS, "by": TEXTS}),
    "replay": ({"timeout": 0}, {"version": TEXTS, "confirmed": [None, 0, 1, ""], "timeout": TIMEOUTS}),
    "feedback": (
        {"request": "words"},
        {"right": [None, 0, 1, ""], **dict.fromkeys(["should_be", "note", "request"], TEXTS)},
    ),
    "read_file": ({}, {"name": TEXTS}),
    "save_files": ({}, {"given": [None, 0, 1]}),
}
TOOL_CALL = {"type": "tool_use", "id": "1", "name": "run_skill", "input": {"name": "parked"}}


@pytest.fixture(scope="module")
def setup(tmp_path_factory, redis_server):
    directory = tmp_path_factory.mktemp("edge-values")
    with Cluster(directory, redis_server) as cluster, asyncio.Runner() as runner:
        cluster.write_config(functions="import skillq\n@skillq.skill\ndef done(a=None): return a")
        cluster.start_worker("--domain", "default")
        cluster.add_skill("parked", domain="unserved", tags=["a"], files={"a.py": ""})
        cluster.add_skill("failed", domain="unserved")
        cluster.add_skill("asking", domain="unserved", confirm=True)
        cluster.run_cli("projects", "set", "shop", "--adhoc", "on")
        cluster.run_cli("projects", "set", "operator", "--adhoc", "on")
        transports = [
            {"url": cluster.url, "prefix": cluster.prefix},
            {"url": cluster.start_server(), "token": cluster.create_token("shop", rights=["admin"])},
        ]
        clients = [
            client_class(**arguments)
            for client_class in (skillq.Client, skillq.AsyncClient)
            for arguments in transports
        ]
        yield SimpleNamespace(
            cluster=cluster,
            http=transports[1],
            operator=cluster.client,
            clients=clients,
            runner=runner,
            directory=directory,
        )
        for client in clients:
            runner.run(collect_value(client.close()))
    assert "Traceback" not in cluster.http_server.log


async def collect_value(value):
    if isinstance(value, AsyncIterator):
        return [item async for item in value]
    if isinstance(value, Iterator):
        return list(value)
    return await value if inspect.isawaitable(value) else value


def summarize_value(value):
    """Return `value` without the ids, times and callers that differ between equal calls."""
    match value:
        case skillq.SkillqError():
            return value.code
        case skillq.Result():
            return value.error.code if value.error else (value.status, value.data)
        case list():
            return list(map(summarize_value, value))
        case dict():
            return len(value)
        case None | bool() | str() | bytes():
            return value
    fields = ("name", "skill", "priority", "input", "context", "request", "note", "wrong", "refused")
    return [getattr(value, field, None) for field in fields]


async def call_method(setup, client, method, arguments):
    operator = setup.operator
    positional = []
    job = None
    arguments = dict(arguments)
    if method in JOB_CASES:
        job = operator.submit("asking" if method in ("approve", "reject") else "parked", files={"a": b""})
        if method in ("replay", "feedback"):
            job.cancel()
        positional = [setup.directory / "saved"] if method == "save_files" else []
    elif method == "retry_failed":
        operator.retry_failed(skill="failed", status="cancelled")
        operator.submit("failed").cancel()
    elif method == "confirm":
        positional = [arguments.pop("request"), *arguments.pop("skills", ["parked"])]
    elif method == "publish":
        positional = [write_skill(setup.directory / "library", "fresh")]
    elif method == "run_tool_calls":
        positional = [operator.tools(), {"role": "assistant", "content": [TOOL_CALL]}]
        arguments.setdefault("timeout", 0)
    try:
        value = await collect_value(getattr(client.job(job.id) if job else client, method)(*positional, **arguments))
    except skillq.SkillqError as error:
        return error.code
    if method in ("cancel", "reject") and "by" not in arguments:
        return job.result().error.message.partition(" the job")[2][:1100] or job.result().error.message
    return summarize_value(value)


def test_every_method_that_takes_arguments_has_cases():
    for blocking, asynchronous, cases in (
        (skillq.Client, skillq.AsyncClient, CLIENT_CASES),
        (Job, AsyncJob, JOB_CASES),
    ):
        for client_class in (blocking, asynchronous):
            methods = inspect.getmembers(client_class, inspect.isfunction)
            names = {name for name, method in methods if len(inspect.signature(method).parameters) > 1}
            assert {name for name in names if not name.startswith("_")} - {"run_operation"} == set(cases)


@pytest.mark.parametrize("method", [*CLIENT_CASES, *JOB_CASES])
def test_an_edge_value_has_the_same_result_from_every_client(setup, method):
    ordinary_arguments, edge_values = (CLIENT_CASES | JOB_CASES)[method]
    if method == "jobs":
        for _ in range(2):
            setup.operator.submit("failed").cancel()
    differences = []
    for name, values in edge_values.items():
        for value in values:
            outcomes = []
            for client in setup.clients:
                try:
                    outcomes.append(
                        setup.runner.run(call_method(setup, client, method, ordinary_arguments | {name: value}))
                    )
                except Exception as error:  # Reported with the other differences.
                    outcomes.append(error)
            if outcomes.count(outcomes[0]) != len(outcomes):
                differences.append(
                    f"{name}={value!a:.30}: " + " | ".join(f"{outcome!a:.70}" for outcome in outcomes[:2])
                )
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("arguments", [{"limit": 0}, {"since": timedelta(0)}])
def test_an_empty_selection_retries_nothing(setup, arguments):
    job = setup.operator.submit("failed")
    job.cancel()
    for client in setup.clients:
        assert setup.runner.run(collect_value(client.retry_failed(status="cancelled", **arguments))) == {}
    assert job.info().retried_as is None


def test_a_bulk_retry_over_several_requests_passes_refusals_and_retries_no_retry(
    http_cluster, make_token_client, monkeypatch
):
    monkeypatch.setattr("skillq.http_client.service.MAX_BATCH_SIZE", 2)
    code = "import skillq\ndef run(): raise skillq.SkillError('PAGED', 'Failed.')"
    name = http_cluster.add_skill(f"once-{uuid.uuid4().hex}", code, at_most_once=True)
    client = make_token_client()
    job_ids = [client.run(name).job_id for _ in range(2)]
    job_ids += [client.run("work", {"fail": "PAGED"}).job_id for _ in range(5)]
    assert list(client.retry_failed(code="PAGED")) == job_ids


@pytest.mark.parametrize("name", ["status", "skill", "domain", "code", "project", "parent"])
def test_an_empty_filter_value_is_refused_and_changes_no_job(setup, name):
    job = setup.operator.submit("failed")
    job.cancel()
    where = {"status": "cancelled", name: ""}
    for client in setup.clients:
        for method in (client.retry_failed, client.jobs):
            with pytest.raises(skillq.SkillqError, match=f"INVALID_INPUT.*filter {name}"):
                setup.runner.run(collect_value(method(**where)))
    headers = {"Authorization": f"Bearer {setup.http['token']}"}
    response = httpx2.post(f"{setup.http['url']}/v1/retries", json=where, headers=headers, trust_env=False)
    assert response.status_code == 400
    assert job.info().retried_as is None


@pytest.mark.parametrize("command", ["cancel", "retry"])
@pytest.mark.parametrize("option", ["--skill", "--status"])
def test_a_bulk_command_refuses_an_empty_filter_value(setup, command, option):
    job = setup.operator.submit("parked")
    completed = setup.cluster.run_cli("jobs", command, option, "", *(["--yes"] if command == "cancel" else []))
    assert completed.returncode != 0
    assert "must not be empty" in completed.stderr
    assert job.status() == "queued"
