import itertools
import json
import secrets
import signal
import subprocess
import textwrap
from pathlib import Path

import skillq
from skillq.auth import tokens
from tests.harness.processes import SKILLQ, Process, build_clean_environment, find_free_port

# Prefixes of the keys that may remain without an expiry once every job is final.
PERSISTENT_KEY_PREFIXES = (
    "format",
    "retention",
    "pushes",
    "watch",
    "revision",
    "names",
    "versions",
    "aliases",
    "domains",
    "skill",
    "retired",
    "pace",
    "schedules",
    "workflows",
    "project",
    "tokens",
    "bearer",
    "granted",
    "former",
    "history",
    "release",
    "pins",
    "stats",
    "hints",
    "meter",
    "filestore",
    "tunings",
    "_kombu.binding",
)


def write_files(directory, files):
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return Path(directory)


def write_skill(library, name, code="def run(**given): return given", schema=None, files=None, **fields):
    front_matter = "".join(
        f"{key}: {json.dumps(value)}\n" for key, value in {"name": name, "description": name, **fields}.items()
    )
    contents = {"SKILL.md": f"---\n{front_matter}---\n", **({"run.py": code} if code else {}), **(files or {})}
    return write_files(Path(library, name), contents | ({"schema.json": json.dumps(schema)} if schema else {}))


class Cluster:
    """A project directory, a unique key prefix, and the processes started for them."""

    def __init__(self, directory, server, url=None, prefix=None):
        self.directory, self.server = Path(directory), server
        self.directory.mkdir(parents=True, exist_ok=True)
        self.url, self.prefix = url or server.url, prefix or f"t{secrets.token_hex(4)}"
        self.environment = build_clean_environment(SKILLQ_URL=self.url, SKILLQ_PREFIX=self.prefix)
        self.client = skillq.Client(self.url, prefix=self.prefix)
        self.processes, self.http_server = [], None
        self._numbers = itertools.count()

    def write_config(self, toml="", functions=None):
        modules = 'modules = ["functions"]\n' if functions else ""
        files = (
            {"functions.py": functions.read_bytes() if isinstance(functions, Path) else functions} if functions else {}
        )
        write_files(self.directory, {"skillq.toml": modules + textwrap.dedent(toml), **files})

    def add_skill(self, name, *args, **kwargs):
        report = self.client.publish(write_skill(self.directory / "skills", name, *args, **kwargs))
        assert not report.refused, report.refused
        return name

    def add_workflow(self, name, text):
        """Publish the workflow `name`. `text` is its YAML without the `workflow:` line."""
        directory = write_files(
            self.directory / "skills", {f"{name}.yaml": f"workflow: {name}\n{textwrap.dedent(text)}"}
        )
        report = self.client.publish(directory / f"{name}.yaml")
        assert not report.refused, report.refused
        return name

    def start_command(self, *arguments, before=(), cwd=None, **variables):
        log = self.directory / f"{arguments[0]}-{next(self._numbers)}.log"
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        self.processes.append(Process([*before, *SKILLQ, *arguments], log, cwd=cwd or self.directory, env=environment))
        return self.processes[-1]

    def start_worker(self, *arguments, slots=2, **options):
        return self.start_command("worker", "--concurrency", slots, *arguments, **options).wait_for("event=ready")

    def start_server(self, port=None):
        """Starts `skillq serve`, and returns its URL."""
        self.http_server = self.start_command("serve", "--port", port or find_free_port()).wait_for("skillq is at")
        self.http_url = self.http_server.log.partition("is at ")[2].partition(",")[0]
        return self.http_url

    def create_token(self, project=None, **limits):
        return self.client.run_operation(tokens.create_token(project or f"p{secrets.token_hex(4)}", **limits))[0]

    def run_cli(self, *arguments, stdin="", **variables):
        return subprocess.run(
            [*SKILLQ, *map(str, arguments)],
            cwd=self.directory,
            env=self.environment | variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def get_key(self, name):
        return f"{self.prefix}:{name}"

    def find_leaked_keys(self):
        names = list(self.server.client.scan_iter(f"{self.prefix}:*", count=5000))
        pipeline = self.server.client.pipeline(transaction=False)
        for name in names:
            pipeline.ttl(name)
        lasting = [
            name.removeprefix(f"{self.prefix}:")
            for name, ttl in zip(names, pipeline.execute(), strict=True)
            if ttl == -1
        ]
        return sorted(name for name in lasting if not name.startswith(PERSISTENT_KEY_PREFIXES))

    def close(self):
        self.client.close()
        for process in self.processes:
            process.send(signal.SIGKILL if process is self.http_server else signal.SIGQUIT)
        for process in self.processes:
            process.stop(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
