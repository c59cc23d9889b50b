"""Metrics, alerts, spans, logs, health and scaling."""

import http.server
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import httpx2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client.parser import text_string_to_metric_families

import skillq
from skillq.monitoring import overview
from tests.conftest import FUNCTIONS
from tests.harness import wait_until

ROOT = Path(__file__).parents[2]


def list_workers(cluster):
    return cluster.client.run_operation(overview.get_overview(1))[0].workers


def test_metrics_match_the_jobs_run_and_include_those_that_alert_rules_use(cluster):
    client = cluster.client
    cluster.start_worker("--domain", "default")
    url = cluster.start_server()
    headers = {"Authorization": f"Bearer {cluster.create_token(rights=['monitor'])}"}
    name = cluster.add_skill("unlabelled")
    assert [client.run(skill).ok for skill in (name, name, "wrong_type")] == [True, True, False]
    client.submit("nap.red")
    client.submit("nap", {"seconds": 60})

    def scrape_metrics():
        text = httpx2.get(f"{url}/metrics", headers=headers, trust_env=False).text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        values = {(sample.name.removeprefix("skillq_"), *sample.labels.values()): sample.value for sample in samples}
        return (
            values["jobs_running", "default"] and values["sandbox_starts_total", "default", "warm"] and (text, values)
        )

    text, values = wait_until(scrape_metrics)
    expected = {("queue_depth", "red"): 1, ("workers", "red"): 0, ("workers", "default"): 1, ("slots", "default"): 2}
    expected |= {("jobs_total", "default", "success"): 2, ("jobs_total", "default", "error"): 1}
    expected |= {("sandbox_starts_total", "default", "cold"): 1, ("sandbox_starts_total", "default", "warm"): 1}
    expected |= {("job_run_seconds_count", "default"): 3, ("job_wait_seconds_bucket", "default", "+Inf"): 4}
    assert expected.items() <= values.items()
    assert values["queue_oldest_age_seconds", "red"] > 0
    assert name not in text
    assert httpx2.get(f"{url}/metrics", trust_env=False).status_code == 401
    assert httpx2.post(f"{url}/v1/jobs", headers=headers, json={"skill": "echo"}, trust_env=False).status_code == 403
    assert sum(key[1:2] == ("red",) for key in values) == 33
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/alerts.yml"], check=True)
    referenced_metrics = re.findall(r"skillq_(\w+)", "".join(path.read_text() for path in ROOT.glob("deploy/*")))
    assert {*referenced_metrics} <= {key[0] for key in values}
    assert '"red" has jobs and no worker' in cluster.run_cli("status").stderr


def test_spans_continue_the_callers_trace_through_workflow_steps(cluster):
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(
                span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans
            )
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        cluster.start_worker(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}", NO_PROXY="127.0.0.1"
        )
        cluster.add_skill("tells", "import skillq\ndef run(): return skillq.current_job().traceparent")
        steps = "[{id: a, skill: work, params: {fail: BOOM}, on_failure: {continue: true}}, {id: b, skill: tells}]"
        cluster.add_workflow("traced", f"steps: {steps}")
        with skillq.Client(cluster.start_server(), token=cluster.create_token()) as http_client:
            for client in (cluster.client, http_client):
                with TracerProvider().get_tracer("shop").start_as_current_span("checkout") as parent_span:
                    traceparent = client.run("traced").data
                wait_until(lambda: len(spans) == 3)
                by_name = {span.name: span for span in spans}
                context = parent_span.get_span_context()
                assert {int.from_bytes(span.trace_id) for span in spans} == {context.trace_id}
                assert int.from_bytes(by_name["traced"].parent_span_id) == context.span_id
                assert by_name["work"].parent_span_id == by_name["tells"].parent_span_id == by_name["traced"].span_id
                assert traceparent.split("-")[2] == by_name["tells"].span_id.hex()
                assert by_name["work"].status.message == "BOOM"
                spans.clear()
        collector.shutdown()


def test_worker_logs_json_and_is_healthy_until_it_stops_consuming(cluster):
    cluster.write_config("[worker]\nlease_s = 3", FUNCTIONS)
    assert cluster.run_cli("health").returncode == 1
    worker = cluster.start_command("worker", "--name", "w", "--domain", "default", SKILLQ_LOG_FORMAT="json").wait_for(
        '"ready"'
    )
    failed_result = cluster.client.run("work", {"fail": "BOOM"})
    lines = [json.loads(line) for line in worker.wait_for("BOOM").log.splitlines()]
    assert {"event": "error", "job": failed_result.job_id, "code": "BOOM", "level": "info"}.items() <= lines[-1].items()
    assert [
        cluster.run_cli("health", *options).returncode for options in ([], ["--worker", "w"], ["--domain", "red"])
    ] == [
        0,
        0,
        1,
    ]

    worker.send(signal.SIGSTOP)
    wait_until(lambda: not list_workers(cluster))
    assert "has stopped reporting" in cluster.run_cli("health").stdout
    worker.send(signal.SIGCONT)
    cancel_consumer_argv = [sys.executable, "-m", "skillq_workers", "control", "cancel_consumer", "skillq.default"]
    subprocess.run(cancel_consumer_argv, env=cluster.environment, cwd=cluster.directory, capture_output=True)
    wait_until(lambda: [report for report in list_workers(cluster) if report.problem])
    completed = cluster.run_cli("health")
    assert completed.returncode == 1
    assert "consumers were cancelled" in completed.stdout


def test_autoscale_follows_the_backlog_except_for_jobs_that_a_limit_delays(cluster, tmp_path):
    worker = cluster.start_command("worker", "--autoscale", "1,5").wait_for("event=ready")
    client = cluster.client
    wait_input = {"until": str(tmp_path / "go")}
    jobs = [client.submit("nap.alone", wait_input) for _ in range(9)]
    wait_until(lambda: list_workers(cluster)[0].running)
    assert "event=autoscale" not in worker.log
    jobs += [client.submit("nap", wait_input) for _ in range(9)]
    wait_until(lambda: len(client.jobs(status="running")) == 5)
    (tmp_path / "go").touch()
    assert all(job.result(20).ok for job in jobs)
    wait_until(lambda: list_workers(cluster)[0].slots == 1, 30)
    assert cluster.run_cli("worker", "--autoscale", "4").returncode == 2
