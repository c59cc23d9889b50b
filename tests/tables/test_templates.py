"""The workflows that come with skillq, and `watch`."""

import contextlib
import http.server
import io
import json
import os
import sqlite3
import subprocess
import threading

import openpyxl
import pytest

from skillq.loaders.skill_collection import get_starters_directory
from tests.harness import SKILLQ, build_clean_environment, wait_until, write_files

EXPORTS = {
    path.name: path for path in sorted(get_starters_directory().glob("monthly_reconcile/samples/files/*"), reverse=True)
}
MINIMAL_WORKFLOW = """
steps:
  - {id: fetch, skill: bills.fetch, next: clean}
  - {id: clean, skill: data.clean, params: {rules: [trim, drop_duplicates, {op: fill_null, value: "0"}]}, next: match}
  - {id: match, skill: match.two_sources, next: report, on_failure: {fallback_to: fetch}}
  - {id: report, skill: report.generate, next: notify}
  - {id: notify, skill: message.send}
"""


@pytest.fixture
def messages(cluster):
    """What `message.send` has posted."""
    received = []

    class WebhookHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        cluster.write_config(
            f'[grants."message.send"]\nnetwork = ["{host}"]\n[config."message.*"]\ndefault_url = "http://{host}/"'
        )
        assert not cluster.client.publish("starters").refused
        cluster.start_worker()
        yield received
        server.shutdown()


def read_report_rows(job):
    return [row for row in openpyxl.load_workbook(io.BytesIO(job.read_file("report.xlsx"))).active.values if any(row)]


def test_monthly_reconcile_reports_the_differences_after_a_review(cluster, messages):
    job = cluster.client.submit("monthly_reconcile", {"month": "2030-01", "min_rate": 0.9}, files=EXPORTS)
    assert wait_until(job.approvals)[0].question.startswith("Only 85% matched.")
    assert not messages
    job.approve()
    assert job.result().data["notified"]
    assert "18 matched, 1 different" in messages[0]["text"]
    assert read_report_rows(job)[2:] == [
        ("(finding)", "Invoice", "Amount (ledger)", "Amount (bank)"),
        ("Amount differs", "INV-0104", 2310.45, 2130.45),
        ("only in ledger", "INV-0120", 309.9, None),
        ("only in bank", "INV-0109", None, 735.5),
    ]


@pytest.mark.parametrize("rows", [3, 900])
def test_minimal_reconciliation_workflow_inherits_every_param(cluster, messages, rows):
    ledger = "invoice,amount,note\n" + "".join(f"{n:05},{n}.50,x\n" for n in [0, *range(rows)])
    statement = "Amount;Invoice;paid\n" + "".join(f"{n + n % 2},50;{n:05};2030-01-31\n" for n in range(rows - 1))
    job = cluster.client.submit(
        cluster.add_workflow("plain", MINIMAL_WORKFLOW), files={"a.csv": ledger, "b.csv": statement}
    )
    assert job.result().data["status"] == 204
    summary = f"By invoice: {rows // 2} matched, {(rows - 1) // 2} different, 1 only in a.csv, 0 only in b.csv."
    assert messages == [{"text": f"Report: {summary}"}]
    assert len(read_report_rows(job)) == 3 + (rows - 1) // 2 + 1
    assert read_report_rows(job)[3] == ("amount differs", "00001", 1.5, 2.5)


def test_supplier_intake_records_inbox_certificates_in_local_mode(tmp_path):
    def run_cli(*arguments):
        return subprocess.run(
            [*SKILLQ, *arguments],
            cwd=tmp_path,
            env=build_clean_environment(),
            capture_output=True,
            text=True,
            check=True,
        )

    try:
        run_cli("init", "--template", "supplier_intake")
        assert run_cli("skills", "check", "--strict").stdout.endswith("0 errors, 0 warnings.\n")
        submitted = run_cli("watch", "inbox", "--run", "supplier_intake", "--once", "--settle", "0").stdout
        exact, similar = (line.split()[0] for line in submitted.splitlines())
        assert json.loads(run_cli("jobs", "follow", exact).stdout)["kind"] == "ISO 9001"
        wait_until(lambda: "Is that Example Freight GmbH?" in run_cli("jobs", "show", similar).stderr)
        run_cli("jobs", "approve", similar, "--by", "ops")
        assert "✓ same_company  decided by ops\n" in run_cli("jobs", "follow", similar).stderr
    finally:
        run_cli("down")
    with contextlib.closing(sqlite3.connect(tmp_path / "suppliers.db")) as database:
        stored = database.execute("SELECT supplier_id, kind, expires FROM certificates ORDER BY 1").fetchall()
    assert stored == [("001", "ISO 9001", "2032-03-31"), ("002", "insurance", "2031-06-30")]


def test_watch_submits_each_whole_file_once_across_restarts(cluster):
    cluster.start_worker()
    cluster.add_skill("read", "def run(file): return open(file).read()")
    inbox = cluster.directory / "inbox"
    client = cluster.client
    write_files(
        inbox, {"a.txt": "a", "copy.txt": "a", "B.TXT": "b", "other.csv": "c", ".hidden.txt": "d", "empty.txt": ""}
    )
    os.symlink(cluster.directory / "skillq.toml", inbox / "link.txt")
    arguments = ("watch", inbox, "--glob", "*.txt", "--run", "read", "--settle", "0.1")

    def list_results():
        return sorted(client.job(job.job_id).result().data for job in client.jobs())

    with (inbox / "slow.txt").open("w") as slow:
        print("half", end="", file=slow, flush=True)
        watcher = cluster.start_command(*arguments).wait_for("submitted before")
        (inbox / "z.txt").write_text("z")
        wait_until(lambda: list_results() == ["a", "b", "z"], description=list_results)
        slow.write(" and the rest")
    wait_until(lambda: "half and the rest" in list_results())
    watcher.kill()

    assert cluster.run_cli("jobs", "purge", "--yes").returncode == 0
    (inbox / "a.txt").write_text("changed")
    assert cluster.run_cli(*arguments, "--once").returncode == 0
    assert list_results() == ["changed"]
