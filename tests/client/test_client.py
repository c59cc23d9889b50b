import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
import multiprocessing
import pickle
import socket
import subprocess
import sys
import time

import pytest

import skillq
from tests.harness import find_free_port, read_start_records, wait_until


@pytest.fixture
def client(client_per_transport):
    """Every test that takes it runs over Redis and over HTTP."""
    return client_per_transport


def test_a_result_has_the_documented_shape(client):
    result = client.run("add", {"a": "2", "b": 3}).to_dict()
    assert result.pop("job_id")
    assert result.pop("version")
    assert result.pop("usage")["wall_s"] > 0
    streams = {"files": [], "stdout": "", "stderr": "", "exit_code": None, "progress": None}
    assert result == {"skill": "add", "status": "success", "data": 5, "error": None, "attempts": 1, **streams}


def test_names_and_aliases_match_in_any_case(client):
    assert [client.run(name, {"a": 1}).skill for name in ("ADD", "add up", "Add-Up")] == ["add"] * 3


def test_a_function_receives_its_annotated_types(client):
    job_input = {"lines": [{"price": "0.10", "quantity": "3"}, {"price": "0.20"}], "sent": "2030-01-01"}
    invoice = {"id": "00000000-0000-0000-0000-000000000001", "due": "2030-01-31", "total": "0.50"}
    assert client.run("invoice", job_input).data == invoice
    error = client.run("invoice", job_input | {"lines": [{"price": "1", "quantity": 13}]}).error
    assert error.code == "INVALID_INPUT"
    assert "unlucky" in error.message
    assert client.run("wrong_type").error.code == "INVALID_OUTPUT"


def test_async_functions_share_one_loop_in_each_slot(client):
    assert len({client.run("loop_id").data for _ in range(10)}) <= 2


def test_a_function_reads_its_job_id_attempt_context_and_config(client):
    result = client.run("probe", context={"user": "42"})
    assert result.data == {
        "id": result.job_id,
        "attempt": 1,
        "context": {"user": "42"},
        "config": {"colour": "red", "size": 3},
    }


def test_a_function_reads_input_files_and_returns_output_files(client, tmp_path):
    (tmp_path / "a").write_text("hello")
    result = client.run("shout_file", {"name": "a"}, files={"a": tmp_path / "a"})
    assert client.job(result.job_id).read_file(result.files[0].name) == b"HELLO"


def test_a_function_is_stopped_at_its_deadline(client):
    assert client.run("nap.brief", {"seconds": 9}).error.code == "TIMEOUT"
    assert client.run("nap.brief").ok


def test_timeout_limits_the_wait_and_not_the_job(client):
    result = client.run("nap", {"seconds": 0.6}, timeout=0.1)
    assert not result.final
    assert result.error is None
    assert client.job(result.job_id).result().ok


def test_large_inputs_and_results_arrive_unchanged(client):
    value = 'é\n"' * 1_000_000
    assert client.run("echo", {"value": value}).data == value
    assert [result.data for result in client.map("echo", [{"value": value}, {}] * 2)] == [value, None] * 2


def test_a_large_request_may_take_longer_than_the_socket_timeout(shared_cluster):
    def relay_bytes(source, sink, pause_s):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                sink.sendall(data)
                time.sleep(pause_s * len(data) / (1 << 18))
            sink.shutdown(socket.SHUT_WR)

    with socket.create_server(("127.0.0.1", 0)) as slow_listener, concurrent.futures.ThreadPoolExecutor() as threads:
        client = skillq.Client(
            f"redis://127.0.0.1:{slow_listener.getsockname()[1]}?socket_timeout=1", prefix=shared_cluster.prefix
        )
        submitted = threads.submit(client.submit, "echo", files={"a": bytes(30 << 20)})
        with (
            slow_listener.accept()[0] as client_socket,
            socket.create_connection(("127.0.0.1", shared_cluster.server.port)) as redis_socket,
        ):
            relays = [
                threads.submit(relay_bytes, client_socket, redis_socket, 0.02),
                threads.submit(relay_bytes, redis_socket, client_socket, 0),
            ]
            assert shared_cluster.client.job(submitted.result().id).result().ok
            client.close()
            concurrent.futures.wait(relays)


def test_results_that_are_read_ahead_belong_to_their_own_jobs(client):
    jobs = [client.submit("add", {"a": n, "b": 0}, delay=600 if n == 40 else None) for n in range(80)]
    assert jobs[-1].result().data == 79
    assert [job.result().data for job in jobs[:40]] == list(range(40))
    assert jobs[40].result(timeout=0).status == "scheduled"
    assert jobs[40].cancel()
    assert [job.result().data for job in jobs[41:]] == list(range(41, 80))
    assert jobs[40].result().status == "cancelled"


def test_map_keeps_input_order_including_refused_inputs(client):
    results = list(client.map("add", ({"a": "x" if n % 700 == 1 else n} for n in range(3000))))
    assert [result.data or result.error.code for result in results] == [
        "INVALID_INPUT" if n % 700 == 1 else n + 1 for n in range(3000)
    ]


def test_map_reads_only_a_window_ahead(client):
    numbers = itertools.count()
    results = client.map("add", ({"a": n} for n in numbers), window=10)
    assert [result.data for result in itertools.islice(results, 25)] == list(range(1, 26))
    assert next(numbers) <= 36


def test_map_returns_no_result_for_no_input_and_errors_for_an_unknown_skill(client):
    assert list(client.map("add", [])) == []
    assert [result.error.code for result in client.map("nothing", [{}] * 3)] == ["SKILL_NOT_FOUND"] * 3


def test_map_submits_nothing_after_its_timeout(cluster):
    results = list(cluster.client.map(cluster.add_skill("idle"), [{}] * 5, window=2, timeout=0.5))
    assert [result.error.code if result.error else result.status for result in results] == ["queued"] * 2 + [
        "TIMEOUT"
    ] * 3
    assert len(cluster.client.jobs()) == 2


def test_map_starts_a_job_before_it_asks_a_slow_source_for_more(shared_cluster, tmp_path):
    def generate_inputs():
        for count in range(1, 4):
            time.sleep(0.02)
            yield {"trace": str(tmp_path / "trace")}
            wait_until(lambda count=count: len(read_start_records(tmp_path / "trace")) == count, 5)

    assert [result.ok for result in shared_cluster.client.map("nap", generate_inputs())] == [True] * 3


def test_an_async_source_may_wait_for_earlier_results(shared_cluster):
    async def count_up():
        queue = asyncio.Queue()
        received = []
        queue.put_nowait(0)

        async def generate_inputs():
            while (number := await queue.get()) < 3:
                yield {"a": number}

        async with skillq.AsyncClient(shared_cluster.url, prefix=shared_cluster.prefix) as client:
            async for result in client.map("add", generate_inputs()):
                received.append(result.data)
                queue.put_nowait(result.data)
        return received

    assert asyncio.run(count_up()) == [1, 2, 3]


def test_a_tls_option_without_tls_is_named_in_the_error():
    with pytest.raises(skillq.SkillqError, match=r"ssl_cert_reqs\. TLS needs rediss"):
        skillq.Client("redis://host?ssl_cert_reqs=none")


def test_one_client_serves_many_threads(client):
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda n: client.run("add", {"a": n}).data, range(500))) == list(range(1, 501))


def test_a_client_survives_a_fork(client):
    def check_additions(start):
        assert [client.run("add", {"a": n}).data for n in range(start, start + 100)] == list(
            range(start + 1, start + 101)
        )

    check_additions(0)
    children = [multiprocessing.get_context("fork").Process(target=check_additions, args=[n * 1000]) for n in (1, 2)]
    for child in children:
        child.start()
    check_additions(5000)
    assert [child.join() or child.exitcode for child in children] == [0, 0]


def test_wait_falls_back_to_polling_when_result_push_is_lost(shared_cluster):
    def generate_inputs():
        yield from [{"seconds": 0.3}] * 2

    results = shared_cluster.client.map("nap", generate_inputs())
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(list, results)
        while not waiting.done():
            for job in shared_cluster.client.jobs(status="running"):
                shared_cluster.server.client.hdel(shared_cluster.get_key(f"job:{job.job_id}"), "inboxes")
    assert [result.ok for result in waiting.result()] == [True, True]


def test_an_unknown_job_is_an_error(client):
    for method_name in ("status", "result", "cancel", "retry", "approve"):
        with pytest.raises(skillq.SkillqError, match="JOB_NOT_FOUND"):
            getattr(client.job("0000"), method_name)()
    with pytest.raises(skillq.SkillqError, match="JOB_NOT_FOUND"):
        client.job("a b:*")


@pytest.mark.timeout(10)
def test_an_unreachable_redis_is_a_clear_error_without_the_password():
    url = f"redis://:hunter2@127.0.0.1:{find_free_port()}"
    with skillq.Client(url) as client:
        errors = [client.run("a").error, next(client.map("a", [{}])).error]
        with pytest.raises(skillq.SkillqError, match="UNAVAILABLE"):
            client.job("a").result()

    async def run():
        async with skillq.AsyncClient(url) as client:
            return await client.run("a")

    for error in (*errors, asyncio.run(run()).error):
        assert error.code == "UNAVAILABLE"
        assert "127.0.0.1" in error.message
        assert "hunter2" not in error.message


@pytest.mark.parametrize("url", ["localhost:6379", "amqp://host", "redis://:hunter2/x@host", "redis://host:hunter2"])
def test_a_bad_url_is_explained_without_being_quoted(url):
    with pytest.raises(skillq.SkillqError, match="not a Redis URL") as raised:
        skillq.Client(url)
    assert "hunter2" not in str(raised.value)


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(skillq.SkillError("A", "b", retryable=True, details={"c": 1})))
    assert (error.code, error.message, error.retryable, error.details) == ("A", "b", True, {"c": 1})


def test_importing_loads_nothing_heavy():
    code = "import sys, skillq; a = set(sys.modules); skillq.Client; print(a & {'redis', 'msgspec'}, set(sys.modules) & {'celery', 'pydantic', 'yaml'})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() set()\n"


@pytest.mark.parametrize("pair", [(skillq.Client, skillq.AsyncClient), (skillq.Job, skillq.AsyncJob)])
def test_the_async_client_has_the_same_methods(pair):
    def describe_methods(client_class):
        public = {
            name: value for name, value in vars(client_class).items() if name[0] != "_" and name != "run_operation"
        }
        return {
            name: [
                (parameter.name, parameter.kind, parameter.default)
                for parameter in inspect.signature(function).parameters.values()
            ]
            for name, function in public.items()
        }

    assert describe_methods(pair[0]) == describe_methods(pair[1])


def test_the_async_client_works_on_one_loop_after_another(shared_cluster):
    client = skillq.AsyncClient(shared_cluster.url, prefix=shared_cluster.prefix)

    async def generate_inputs():
        for n in range(600):
            yield {"a": n}

    async def use_client():
        async with client:
            before = shared_cluster.server.client.info()["connected_clients"]
            results = await asyncio.gather(*(client.run("add", {"a": n}) for n in range(1000)))
            assert [result.data for result in results] == list(range(1, 1001))
            assert shared_cluster.server.client.info()["connected_clients"] <= before + 4
            assert [result.data async for result in client.map("add", generate_inputs())] == list(range(1, 601))
            job = await client.submit("nap", {"seconds": 9})
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(job.result(), 0.1)
            assert await job.cancel()
            assert (await job.result()).status == await job.status() == "cancelled"
            assert (await client.run("ad")).error.code == "SKILL_NOT_FOUND"

    asyncio.run(use_client())
    shared_cluster.server.client.script_flush()
    asyncio.run(use_client())
