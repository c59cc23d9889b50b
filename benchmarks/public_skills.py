"""Try collections of Agent Skills: python -m benchmarks.public_skills DIRECTORY...

Each is published under a namespace, and every SKILL.md in it must be accounted for. Then its offline scripts run
both through skillq and directly, from a copy of the skill's directory. The direct run has a read-only view of
this machine with no network, because the code is other people's.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from skillq.loaders import capability_scan
from skillq.loaders.skill_collection import load_collection
from skillq.loaders.skill_directory import LoadedSkill
from tests.harness import Cluster, RedisServer, write_skill

PROGRAMS = {"python": sys.executable, "shell": "bash", "node": "node"}
Observation = tuple[int | None, str, dict[str, str]]


def run_directly(skill: LoadedSkill, script: str, args: list[str]) -> Observation | None:
    assert skill.bundle
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        directory = Path(shutil.copytree(skill.path, f"{scratch}/skill", ignore_dangling_symlinks=True))
        before = hash_files(directory)
        program = PROGRAMS[capability_scan.detect_language(script, skill.bundle.files[script]) or ""]
        argv = [
            "bwrap",
            "--unshare-all",
            "--ro-bind",
            "/",
            "/",
            "--dev",
            "/dev",
            "--proc",
            "/proc",
            "--bind",
            scratch,
            scratch,
        ]
        environment = {"PATH": os.environ["PATH"], "HOME": scratch, "TMPDIR": scratch, "LANG": "C.UTF-8", "TZ": "UTC"}
        environment["PYTHONDONTWRITEBYTECODE"] = "1"
        try:
            completed = subprocess.run(
                [*argv, "--die-with-parent", program, script, *args],
                cwd=directory,
                env=environment,
                input=b"",
                capture_output=True,
                timeout=5,
            )
        except subprocess.TimeoutExpired:
            return None
        changed_files = {name: digest for name, digest in hash_files(directory).items() if before.get(name) != digest}
    return completed.returncode, completed.stdout.decode(errors="replace"), changed_files


def hash_files(directory: Path) -> dict[str, str]:
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def find_repeatable_call(skill: LoadedSkill, script: str) -> tuple[list[str], Observation] | None:
    """Return arguments for which `script` gives deterministic output other than its usage text, and that output."""
    assert skill.bundle
    data = [name for name in skill.bundle.files if "sample" in name and name.endswith((".json", ".csv"))][:2]
    for args in (*([name] for name in data), ["--sample"], ["SKILL.md"], []):
        observation = run_directly(skill, script, args)
        worked = (
            observation
            and observation[0] == 0
            and (observation[1] or observation[2])
            and "usage" not in observation[1][:200].lower()
        )
        if observation and worked and all(run_directly(skill, script, args) == observation for _ in range(6)):
            return args, observation
    return None


def try_collection(cluster: Cluster, directory: Path, namespace: str, max_scripts: int) -> dict[str, Any]:
    started_at = time.perf_counter()
    report = cluster.client.publish(directory, namespace=namespace)
    elapsed_s = time.perf_counter() - started_at
    library = load_collection([directory], namespace)
    documents = [Path(top) for top, _, names in os.walk(directory) if "skill.md" in map(str.lower, names)]
    reported_paths = {Path(skill.path) for skill in library.skills} | {
        Path(each.path) for each in (*report.refused, *library.notes)
    }
    dropped = [
        str(each)
        for each in documents
        if each not in reported_paths and not any(path.parent == each for path in reported_paths)
    ]

    outcomes: Counter[str] = Counter()
    different = []
    scripts = [
        (skill, name)
        for skill in library.skills
        for name in skill.manifest.scripts
        if "network" not in skill.manifest.appears_to
    ]
    for skill, script in scripts[:: 1 + len(scripts) // max_scripts]:
        if call := find_repeatable_call(skill, script):
            result = cluster.client.run_script(skill.manifest.name, script, call[0])
            same = (result.exit_code, result.stdout, {file.name: file.sha256 for file in result.files}) == call[1]
            outcomes["same" if same else "different"] += 1
            different += [] if same else [f"{skill.path}/{script} {call[0]}: {result.error and result.error.code}"]
        else:
            outcomes["no repeatable call found"] += 1
    counts = {"SKILL.md files": len(documents), "published": len(report.skills), "refused": len(report.refused)}
    return counts | {
        "seconds": round(elapsed_s, 2),
        "silently dropped": dropped,
        "scripts": outcomes,
        "different": different,
    }


def time_bulk_publish(cluster: Cluster) -> float:
    """Return the seconds that `skillq publish` takes for 1,000 skills, each with a 300-line script."""
    for number in range(1000):
        script = "import json\n" + "".join(
            f"def f{n}(x):\n    y = json.dumps([x, {number}])\n    return y * {n}\n" for n in range(100)
        )
        write_skill(cluster.directory / "many", f"skill-{number}", None, files={"scripts/a.py": script})
    started_at = time.perf_counter()
    assert "1,000 new" in cluster.run_cli("publish", "many").stdout
    return round(time.perf_counter() - started_at, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("--scripts", type=int, default=150, help="the most to try from each, evenly spread")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer(directory) as server,
        Cluster(directory, server) as cluster,
    ):
        report: dict[str, Any] = {"seconds to publish 1,000 skills": time_bulk_publish(cluster)}
        cluster.start_worker(UV_OFFLINE="1")  # Nothing that the skills ask for is downloaded.
        for number, each in enumerate(args.directories):
            report[each.name] = try_collection(cluster, each, f"c{number}", args.scripts)
    print(json.dumps(report, indent=2))


main()
