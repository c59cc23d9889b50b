"""`init --compose`: adapt skillq's own compose file to a project, with a worker service for each of its domains."""

import os
import re
import secrets
from pathlib import Path

from skillq.cli import output
from skillq.client.sync_client import Client
from skillq.config import Config
from skillq.settings import Settings

_COMPOSE_FILE = "docker-compose.yml"
_SECCOMP_PROFILE = "docker/seccomp.json"
_WORKER_SERVICES = re.compile(r"(?:^  worker-.*\n(?:    .*\n)+\n?)+", re.M)
_IMAGE_LINE = "image: ${SKILLQ_IMAGE:-localhost/skillq} # In skillq's checkout: docker build --tag localhost/skillq ."


def write_compose_files(directory: Path, as_json: bool) -> None:
    """Write the compose file, its seccomp profile and generated passwords to `directory`. Keep existing files."""
    domains = _list_domains(directory)
    source_directory = _find_source_directory()
    compose_text = (source_directory / _COMPOSE_FILE).read_text("utf-8")
    compose_text = _WORKER_SERVICES.sub("".join(map(_format_worker_service, domains)), compose_text)
    compose_text = compose_text.replace("build: .", _IMAGE_LINE)
    compose_text = compose_text.replace("run scripts/compose-env first", "set it in .env")
    texts_by_name = {
        _COMPOSE_FILE: compose_text,
        _SECCOMP_PROFILE: (source_directory / _SECCOMP_PROFILE).read_text("utf-8"),
        ".env": f"REDIS_PASSWORD={secrets.token_hex(24)}\nFLOWER_BASIC_AUTH=skillq:{secrets.token_hex(12)}\n",
        ".gitignore": ".env\n",
    }
    written_paths = []
    kept_paths = []
    for name, text in texts_by_name.items():
        path = directory / name
        if path.exists():
            kept_paths.append(str(path))
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = 0o600 if name == ".env" else 0o666
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "w") as file:
            file.write(text)
        written_paths.append(str(path))

    # A compose file that already existed may lack the services of newer domains.
    current_text = (directory / _COMPOSE_FILE).read_text("utf-8")
    if missing_domains := [domain for domain in domains if f"worker-{domain}:" not in current_text]:
        next_step = f"Add these to its services:\n\n{''.join(map(_format_worker_service, missing_domains))}"
    else:
        next_step = "Keep .env out of git, and start it: docker compose up --detach"
    output.print_written_files(written_paths, kept_paths, as_json, next_step)


def _find_source_directory() -> Path:
    """A wheel has the compose files in `skillq/compose`. A checkout has them at the repository's root."""
    package_directory = Path(__file__).parents[2]
    if (package_directory / "compose").is_dir():
        return package_directory / "compose"
    return package_directory.parents[1]


def _list_domains(directory: Path) -> list[str]:
    """Return the domains of the project in `directory` and, if SKILLQ_URL is set, of all published skills."""
    manifests = [skill.manifest for skill in Config.load(directory).load_skills(directory).skills]
    if Settings.load().url:
        with Client() as client:
            manifests += client.skills()
    return sorted({"default", *(manifest.domain for manifest in manifests if not manifest.flow)})


def _format_worker_service(domain: str) -> str:
    return f'  worker-{domain}:\n    <<: *worker\n    command: [worker, --domain, "{domain}", --autoscale, "1,4"]\n\n'
