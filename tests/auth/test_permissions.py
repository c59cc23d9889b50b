import base64
import http.server
import io
import ipaddress
import json
import ssl
import subprocess
import threading
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skillq.host_allowlist import Allowlist, HostRule, is_public_address
from skillq_workers.execution.secret_masking import SecretMasker
from tests.harness import Cluster, wait_until

SECRET = 's3cr3t/"Token"+1'
FETCH = """
    import ssl, urllib.request
    def run(url, body=None, headers={}):
        context = ssl.create_default_context(cafile="ca.pem") if url.startswith("https") else None
        return urllib.request.urlopen(urllib.request.Request(url, body and body.encode(), headers), context=context).read().decode()
"""


class LoopbackSite(http.server.ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.address = f"127.0.0.1:{self.server_port}"
        self.requests = []
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers, body))
        path, _, query = self.path.partition("?")
        status, content_type, content = {
            "/json": (200, "application/json", b'{"a": 0.1, "b": 0.12345678901234567890}'),
            "/bills.csv": (200, "text/csv", b"id;amount\n007;1,50\n"),
            "/long.txt": (200, "text/plain", b"x" * 3_000_000),
            "/redirect": (302, "text/plain", b""),
            "/gone": (404, "text/plain", b"no"),
            "/flaky": (
                503 if [request[0] for request in self.server.requests].count(path) == 1 else 200,
                "text/plain",
                b"",
            ),
        }.get(path, (200, "text/plain", b"got %d" % len(body)))
        self.send_response(status)
        for name, value in {"Content-Type": content_type, "Content-Length": len(content), "Location": query}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def granted_cluster(tmp_path_factory, redis_server):
    directory = tmp_path_factory.mktemp("granted")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", "key.pem", "-out", "ca.pem"], cwd=directory, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(directory / "ca.pem", directory / "key.pem")
    with (
        LoopbackSite() as site,
        LoopbackSite(tls) as secure,
        LoopbackSite() as other,
        LoopbackSite() as forbidden,
        Cluster(directory, redis_server) as cluster,
    ):
        cluster.site = site
        cluster.secure = secure
        cluster.other = other
        cluster.forbidden = forbidden
        hosts = json.dumps([site.address, secure.address, other.address])
        cluster.write_config(f"""
            [grants."*.fetch"]
            network = {hosts}
            [grants.by-name]
            network = ["localhost:{site.server_port}", "*:{site.server_port}"]
            [grants."keeper*"]
            secrets = ["TOKEN"]
            [grants."message.send"]
            network = {hosts}
            secrets = ["HOOK_TOKEN"]
            [config."message.send"]
            default_url = "{site.url}/flaky"
        """)
        cluster.client.publish("starters")
        for name in ("my.fetch", "by-name", "asks-only"):
            cluster.add_skill(name, FETCH, network=[site.address])
        cluster.main_worker = cluster.start_worker("--verbose", TOKEN=SECRET, HOOK_TOKEN="hook-token")
        yield cluster
        assert forbidden.requests == []


def test_granted_hosts_are_reached_over_http_and_https(granted_cluster):
    for site in (granted_cluster.site, granted_cluster.secure):
        job_input = {"url": f"{site.url}/a?b=c", "body": "x" * 2_000_000}
        assert (
            granted_cluster.client.run(
                "my.fetch", job_input, files={"ca.pem": granted_cluster.directory / "ca.pem"}
            ).data
            == "got 2000000"
        )
    granted_cluster.client.run("my.fetch", {"url": granted_cluster.site.url, "headers": {"Host": "other.example"}})
    assert granted_cluster.site.requests[-1][1].get_all("Host") == [granted_cluster.site.address]


def test_a_host_without_a_grant_is_denied_and_named_in_the_error(granted_cluster):
    site = granted_cluster.site
    forbidden = granted_cluster.forbidden
    files = {"ca.pem": granted_cluster.directory / "ca.pem"}
    for skill, url, expected_text in [
        ("my.fetch", forbidden.url, forbidden.address),
        ("my.fetch", f"https://{forbidden.address}", forbidden.address),
        ("my.fetch", f"{site.url}/redirect?{forbidden.url}", forbidden.address),
        ("my.fetch", "http://name.invalid/", "name.invalid"),
        ("asks-only", site.url, site.address),
        ("by-name", f"http://localhost:{site.server_port}", "private address"),
        ("by-name", site.url, "private address 127.0.0.1"),
        ("by-name", f"http://2130706433:{site.server_port}", "private address 127.0.0.1"),
    ]:
        error = granted_cluster.client.run(skill, {"url": url}, files=files).error
        assert error.code == "NETWORK_DENIED", url
        assert expected_text in error.message, url


def test_a_denial_is_reported_when_the_skill_catches_it_or_bypasses_the_proxy(granted_cluster):
    swallow = (
        f"import urllib.request\ntry: urllib.request.urlopen({granted_cluster.forbidden.url!r})\nexcept OSError: pass"
    )
    assert (
        granted_cluster.client.run("python.run", {"code": swallow}).error.details["port"]
        == granted_cluster.forbidden.server_port
    )
    error = granted_cluster.client.run(
        "python.run", {"code": "import socket; socket.create_connection(('name.invalid', 80))"}
    ).error
    assert error.code == "NETWORK_DENIED"
    assert "name.invalid" in error.message


@pytest.mark.parametrize(
    "address",
    "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.1.1 172.16.0.1 192.0.0.9 192.168.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::".split(),  # noqa: SIM905
)
def test_a_private_address_is_allowed_only_when_listed_explicitly(address):
    assert not Allowlist(["*"]).allows_address(address, 80)
    assert Allowlist([f"[{address}]" if ":" in address else address]).allows_address(address, 80)


@given(st.ip_addresses(v=4))
def test_an_ipv4_address_is_classified_equally_when_embedded_in_ipv6(address):
    assert (
        is_public_address(ipaddress.ip_address(f"::ffff:{address}"))
        == is_public_address(ipaddress.ip_address(f"64:ff9b::{address}"))
        == is_public_address(address)
    )


def test_an_allowlist_requires_both_name_and_port_to_match():
    allowlist = Allowlist(["Example.com", "*.example.org", "https://example.net/", "example.net:8443"])
    allowed = [("EXAMPLE.com.", 443), ("a.b.example.org", 80), ("example.net", 443), ("example.net", 8443)]
    refused = [
        ("a.example.com", 443),
        ("example.com", 22),
        ("badexample.org", 80),
        ("example.org", 80),
        ("example.net", 80),
    ]
    assert [allowlist.allows_name(*destination) for destination in allowed + refused] == [True] * 4 + [False] * 5
    assert allowlist.allows_address("93.184.216.34", 443)
    assert allowlist.allows_address("2606:4700::1", 443)
    for invalid_rule in ("example.com/only/this", "10.0.0.0/8", "a b", "", "example.com:x", "a*.com"):
        with pytest.raises(ValueError, match="is not a host"):
            HostRule.from_pattern(invalid_rule)


def test_a_secret_reaches_only_its_skill_and_is_masked_in_all_output(granted_cluster):
    code = """
        import base64, os, sys, time, urllib.parse, skillq
        def run(fail=False):
            token = os.environ["TOKEN"]
            print(token, urllib.parse.quote(token), base64.b64encode(token.encode()), file=sys.stderr)
            print({"token": token})
            open("file", "w").write(token)
            skillq.progress(message=token)
            time.sleep(0.5)
            if fail:
                raise skillq.SkillError(token, token, details={token: token})
            return {"length": len(token), token: [f"Bearer {token}"]}
    """
    client = granted_cluster.client
    for name in ("keeper", "stranger"):
        granted_cluster.add_skill(name, code, secrets=["TOKEN"])
    results = [list(client.submit("keeper", {"fail": fail}).follow())[-1] for fail in (False, True)]
    assert results[0].data == {"length": len(SECRET), "***": ["Bearer ***"]}
    assert results[1].error.code == "SKILL_ERROR"
    assert "KeyError" in client.run("stranger").error.message
    stored = str(
        [
            granted_cluster.server.client.hgetall(granted_cluster.get_key(f"{part}:{result.job_id}"))
            for result in results
            for part in ("job", "data")
        ]
    )
    assert "progress" in stored
    assert "out:file" in stored
    for text in (stored, granted_cluster.main_worker.log):
        assert "s3cr3t" not in text
        assert base64.b64encode(SECRET.encode()).decode()[:12] not in text


def test_a_secret_is_masked_inside_basic_headers_and_zip_files(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    secrets = SecretMasker(["TOKEN"])
    for user in ("a", "ab", "abc"):
        assert "***" in secrets.mask_text(base64.b64encode(f"{user}:{SECRET}".encode()).decode())
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
            archive.writestr("a", f"<{SECRET}>")
        assert (
            zipfile.ZipFile(io.BytesIO(secrets.mask_file(content.getvalue()))).read("a")
            == b"<" + b"*" * len(SECRET) + b">"
        )


def test_http_fetch_returns_json_files_and_errors_and_drops_credentials_on_redirect(granted_cluster):
    def fetch_path(path, **arguments):
        return granted_cluster.client.run("http.fetch", {"url": granted_cluster.site.url + path, **arguments})

    assert fetch_path("/json").data["json"] == {"a": 0.1, "b": "0.12345678901234567890"}
    long_result = fetch_path("/long.txt")
    assert (long_result.data["file"], len(long_result.data["preview"]), long_result.files[0].size) == (
        "long.txt",
        2000,
        3_000_000,
    )
    assert (fetch_path("/gone").error.code, fetch_path("/gone").attempts) == ("HTTP_ERROR", 1)
    assert (
        fetch_path(f"/redirect?{granted_cluster.other.url}/é x", headers={"Authorization": "mine"}).data["text"]
        == "got 0"
    )
    assert "Authorization" in granted_cluster.site.requests[-1][1]
    assert "Authorization" not in granted_cluster.other.requests[-1][1]
    assert granted_cluster.client.run("bills.fetch", {"url": f"{granted_cluster.site.url}/bills.csv"}).data["rows"] == [
        {"id": "007", "amount": "1.50"}
    ]


def test_message_send_retries_with_one_idempotency_key_and_authenticates_only_to_its_default_url(granted_cluster):
    result = granted_cluster.client.run("message.send", {"text": 'Say "hi"\n', "to": "ops"})
    assert (result.data["status"], result.attempts) == (200, 2)
    for _, headers, body in granted_cluster.site.requests[-2:]:
        assert json.loads(body) == {"text": 'Say "hi"\n', "to": "ops"}
        assert (headers["Authorization"], headers["Idempotency-Key"]) == ("Bearer hook-token", result.job_id)
    assert granted_cluster.client.run("message.send", {"text": "a", "url": granted_cluster.other.url}).ok
    assert "Authorization" not in granted_cluster.other.requests[-1][1]


def test_proxy_connections_are_closed_when_their_job_ends(granted_cluster):
    worker = granted_cluster.main_worker.list_process_tree()[0]
    granted_cluster.add_skill(
        "idle.fetch",
        f"import os, socket\ndef run():\n for _ in range(9):\n  s = socket.create_connection(('127.0.0.1', int(os.environ['HTTP_PROXY'].split(':')[2])))\n  s.sendall(b'CONNECT {granted_cluster.other.address} HTTP/1.1\\r\\n\\r\\n'); s.recv(99); os.dup(s.fileno())",
    )
    assert granted_cluster.client.run("idle.fetch").ok
    wait_until(
        lambda: (
            not [
                connection
                for connection in worker.net_connections()
                if connection.raddr and connection.raddr.port == granted_cluster.other.server_port
            ]
        )
    )
