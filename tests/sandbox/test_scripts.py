"""Skills in the Agent Skills format. Each fixture has a feature that public skills have."""

import json
import stat
import subprocess
import sys
import zipfile

import pytest

from skillq import SkillqError
from skillq.loaders.skill_collection import load_collection
from tests.harness import write_files, write_skill

SKILL_FILES = {
    "SKILL.md": "---\nname: traits\ndescription: Use when: testing\nlicense: MIT\nmetadata: {a: b}\n---\n\n# Read me\n",
    "assets/word.txt": "asset",
    "scripts/argv.py": "import sys\nif __name__ == '__main__': print(sys.argv[1:], sys.stdin.buffer.read())",
    "scripts/sibling.py": "import helper, scripts.deep.more\nprint(helper.X, scripts.deep.more.Y)",
    "scripts/helper.py": "X = 1",
    "scripts/deep/more.py": "Y = 2",
    "scripts/relative.py": "from .helper import X\nprint(X)",
    "scripts/shadow/main.py": "import json\nprint(json.MINE)",
    "scripts/shadow/json.py": "MINE = 'mine'",
    "scripts/assets.py": "import pathlib\nprint((pathlib.Path(__file__).parent / '../assets/word.txt').read_text(), open('assets/word.txt').read())",
    "scripts/writes.py": "import os, shutil\nopen('assets/word.txt', 'a').write('!')\nshutil.copy2('SKILL.md', 'copy.md')\nf = open('unclosed', 'w'); f.write('x')",
    "scripts/prompt.py": "print(input('Name? '), input())",
    "scripts/fails.py": "import sys\nopen('partial', 'w').close()\nprint('{\"ok\": false}')\nprint('why', file=sys.stderr)\nexit(3)",
    "scripts/message.py": "raise SystemExit('bad input')",
    "scripts/late.py": "import atexit, threading, time\natexit.register(print, 'last')\nthreading.Thread(target=lambda: (time.sleep(0.1), print('thread'))).start()",
    "scripts/child.py": "import subprocess, sys\nsubprocess.run([sys.executable, 'scripts/argv.py', 'inner'], check=True)",
    "scripts/shell.sh": 'set -e\nsource "$(dirname "$0")/lib.sh"\necho "$@" $WORD $(cat)\necho note >/dev/stderr\nyes | head -1 >made\npython3 scripts/argv.py </dev/null',
    "scripts/substitution.sh": "while read -r line; do echo got $line; done < <(cat <(echo a) <(echo b))",
    "scripts/lib.sh": "WORD=sourced",
    "scripts/bare": "#!/usr/bin/env bash\necho bare; exit 4",
    "scripts/node.js": "const fs = require('fs');\nif (require.main === module) { console.log(process.argv.slice(2), fs.readFileSync('/dev/stdin', 'utf8')); fs.writeFileSync('made', 'js'); }",
    "scripts/module.mjs": "import { fileURLToPath } from 'url';\nif (process.argv[1] === fileURLToPath(import.meta.url)) console.log('main');",
}
FAILING_SCRIPTS = {
    "scripts/missing.py": "import yaml.nothing_like_it",
    "scripts/caught.py": "import sys\ntry: import cv2\nexcept ImportError as e: sys.exit(str(e))",
    "scripts/missing.js": "require('left-pad')",
    "scripts/direct.js": "require('net').connect(80, 'name.invalid')",
    "scripts/beside.py": "open(__file__ + '.log', 'w')",
    "scripts/beside.sh": "echo > /usr/x",
    "scripts/spin.sh": "yes",
}
ARGS = ["a b", "--", "$HOME", "'é'", ""]


@pytest.fixture(scope="module")
def script_cluster(shared_cluster):
    assert not shared_cluster.client.publish(
        write_files(shared_cluster.directory / "traits", SKILL_FILES | FAILING_SCRIPTS)
    ).refused
    return shared_cluster


@pytest.mark.parametrize(
    "script", [name for name in SKILL_FILES if name.startswith("scripts/") and "relative" not in name]
)
def test_script_has_same_exit_code_streams_and_files_as_direct_run(script_cluster, tmp_path, script):
    skill_directory = write_files(tmp_path / "skill", SKILL_FILES)
    program = {"py": sys.executable, "js": "node", "mjs": "node"}.get(script.rpartition(".")[2], "bash")
    (stdin := tmp_path / "stdin").write_bytes(b"one\ntwo\n")
    environment = script_cluster.environment | {"PYTHONPATH": skill_directory, "PYTHONDONTWRITEBYTECODE": "1"}
    with stdin.open() as stdin_file:
        direct = subprocess.run(
            [program, script, *ARGS],
            cwd=skill_directory,
            env=environment,
            stdin=stdin_file,
            capture_output=True,
            text=True,
        )
    files = {
        str(path.relative_to(skill_directory)): path.read_text()
        for path in skill_directory.rglob("*")
        if path.is_file()
    }

    result = script_cluster.client.run_script("traits", script, ARGS, stdin="one\ntwo\n")
    assert (result.exit_code, result.stdout, result.stderr) == (direct.returncode, direct.stdout, direct.stderr)
    output_files = {
        file.name: script_cluster.client.job(result.job_id).read_file(file.name).decode() for file in result.files
    }
    assert output_files == {name: text for name, text in files.items() if SKILL_FILES.get(name) != text}
    assert (result.error and result.error.code) == ("SKILL_ERROR" if direct.returncode else None)


def test_script_supports_relative_imports_binary_stdin_and_json_stdout(script_cluster):
    assert script_cluster.client.run_script("traits", "relative.py").stdout == "1\n"
    assert (
        script_cluster.client.run_script("traits", "./scripts/argv.py", [1], stdin=b"\xff\0").stdout
        == "['1'] b'\\xff\\x00'\n"
    )
    script_cluster.add_skill("prints", None, files={"a.sh": "cat"})
    assert script_cluster.client.run_script("prints", "a.sh", stdin='{"status": "error", "code": 1}\n').data == {
        "status": "error",
        "code": 1,
    }


@pytest.mark.parametrize(
    ("script", "code", "message_fragment"),
    [
        ("prompt.py", "SKILL_ERROR", "EOFError"),
        ("missing.py", "MISSING_DEPENDENCY", "dependencies: [pyyaml]"),
        ("caught.py", "MISSING_DEPENDENCY", 'dependencies = ["opencv-python-headless"]'),
        ("missing.js", "MISSING_DEPENDENCY", "left-pad"),
        ("direct.js", "NETWORK_DENIED", "name.invalid"),
        ("beside.py", "ACCESS_DENIED", "working directory"),
        ("beside.sh", "ACCESS_DENIED", "/usr/x"),
        ("spin.sh", "OUTPUT_LIMIT", "4 MB"),
        ("scripts/arg.py", "INVALID_INPUT", 'Did you mean "scripts/argv.py"'),
        ("../../bin/sh", "INVALID_INPUT", "has no script"),
    ],
)
def test_failing_script_reports_code_and_cause(script_cluster, script, code, message_fragment):
    error = script_cluster.client.run_script("traits", script).error
    assert error.code == code
    assert message_fragment in error.message


def test_a_shell_script_sees_only_its_own_processes(script_cluster):
    script_cluster.add_skill(
        "looks",
        None,
        files={
            "a.sh": "echo /proc/[0-9]* $(cat /proc/cmdline /proc/version; ls /proc/sys); echo $$; echo '0 65534 1' >/proc/self/uid_map || unshare -U true || echo held"
        },
    )
    proc_entries, pid, last_line = script_cluster.client.run_script("looks", "a.sh").stdout.splitlines()
    assert (proc_entries, last_line) == (f"/proc/{pid}", "held")


def test_input_files_cannot_replace_code(script_cluster):
    client = script_cluster.client
    assert "would replace" in client.run_script("traits", "shell.sh", files={"scripts/lib.sh": "id"}).error.message
    assert client.run_script("traits", "sibling.py", files={"helper.py": "X = 9"}).stdout == "1 2\n"
    assert client.run_script("traits", "assets.py", files={"assets/word.txt": "given"}).stdout == "asset given\n"
    assert client.run_script("traits", "assets.py", files={"assets": ""}).error.code == "INVALID_INPUT"
    assert "has no scripts" in client.run_script("python.run", "run.py").error.message


def test_script_named_run_py_is_not_classified_by_earlier_stderr_warning(script_cluster, tmp_path):
    code = "import sys\ndef run(path): sys.exit(f\"No module named 'x', going on\\n{open(path).read()}\")\nif __name__ == '__main__': run(sys.argv[1])"
    script_cluster.add_skill("runner", code)
    (tmp_path / "a.txt").write_text("other trouble")
    completed = script_cluster.run_cli(
        "script", "runner", "run.py", "--file", tmp_path / "a.txt", "--", tmp_path / "a.txt"
    )
    assert completed.stderr.endswith("other trouble\nSKILL_ERROR: The script exited with code 1.\n")


def test_script_command_forwards_arguments_streams_and_files(script_cluster, tmp_path):
    completed = script_cluster.run_cli(
        "script", "traits", "argv.py", "--stdin", "-", "--", "--json", "--", "x", stdin="in"
    )
    assert (completed.returncode, completed.stdout, completed.stderr) == (0, "['--json', '--', 'x'] b'in'\n", "")
    completed = script_cluster.run_cli("script", "traits", "fails.py", "--out", tmp_path)
    assert (completed.returncode, completed.stdout, (tmp_path / "partial").exists()) == (1, '{"ok": false}\n', True)
    assert json.loads(script_cluster.run_cli("script", "traits", "fails.py", "--json").stdout)["exit_code"] == 3


def test_instructions_and_resources_are_read_by_name(script_cluster):
    client = script_cluster.client
    assert client.instructions("traits") == script_cluster.run_cli("skills", "read", "traits").stdout == "# Read me\n"
    assert client.read_resource("traits", "assets/word.txt") == b"asset"
    assert "assets/word.txt" in client.resources("traits")
    with pytest.raises(SkillqError, match="has no file"):
        client.read_resource("traits", "../skillq.toml")
    script_cluster.add_skill("lone", None, files={"SKILL.md": "Just do it."})
    assert client.run("lone").data == {"instructions": "Just do it.", "resources": ["SKILL.md"]}


def test_loading_accepts_irregular_skills_and_reports_each_skipped_path(tmp_path):
    files = {
        ".hidden/a/SKILL.md": "---\nname: My Fine Skill\nversion: 1.0 beta\ntags: {a: b}\ndependencies: Python 3.8, some luck\n---",
        "outer/skill.md": "# No front matter",
        "outer/inner/SKILL.md": "---\ndescription: " + "long " * 999 + "\n---",
        "copy/outer/skill.md": "# No front matter",
        "copy/outer/inner/SKILL.md": "---\ndescription: " + "long " * 999 + "\n---",
        "中文/SKILL.md": "---\nname: 中文\n---",
    }
    write_files(tmp_path / "elsewhere", {"SKILL.md": "private"})
    root = write_files(tmp_path / "root", files)
    (root / "mirror").mkdir()
    for name, target in {
        "gone": "nowhere",
        "out": "../elsewhere",
        "again": "outer",
        "mirror/SKILL.md": "../.hidden/a/SKILL.md",
    }.items():
        (root / name).symlink_to(target)
    collection = load_collection([root])
    assert sorted(skill.manifest.name for skill in collection.skills) == ["inner", "my-fine-skill", "outer"]
    reported_paths = sorted(
        diagnostic.path.removeprefix(f"{root}/") for diagnostic in collection.notes + collection.errors
    )
    assert reported_paths == ["gone", "mirror/SKILL.md", "out", "outer", "outer/inner", "中文/SKILL.md"]


def test_capability_scan_reports_undeclared_capabilities(cluster):
    files = {"a.py": "import requests, re\nre.compile('x').exec\neval('1')", "b.js": "require('child_process')"}
    write_skill(cluster.directory / "lib", "quiet", None, files={"a.py": "import ast\nast.literal_eval('1')"})
    write_skill(cluster.directory / "lib", "undeclared", None, files=files)
    write_skill(cluster.directory / "lib", "declared", None, files={"a.sh": "curl x"}, network=["example.com"])
    capabilities = {
        skill.name: (skill.appears_to, skill.undeclared)
        for skill in cluster.client.publish(cluster.directory / "lib", dry_run=True).skills
    }
    assert capabilities == {
        "quiet": ([], []),
        "undeclared": (["dynamic code", "network", "subprocesses"], ["network"]),
        "declared": (["network", "subprocesses"], []),
    }
    assert "network (not declared)" in cluster.run_cli("publish", "lib", "--dry-run").stdout
    assert cluster.client.skills() == []


def get_changes(report):
    return {skill.name: skill.change for skill in report.skills}


def test_sources_keep_their_names_and_prune_only_their_own(cluster):
    client = cluster.client
    first_source = cluster.directory / "first"
    second_source = cluster.directory / "second"
    for name in ("kept", "dropped"):
        write_skill(first_source, name)
    write_skill(second_source, "kept", "def run(): ...")
    client.publish(first_source)
    assert str(first_source) in client.publish(second_source).refused[0].message
    assert get_changes(client.publish(second_source, namespace="t")) == {"t.kept": "new"}
    copy = write_skill(cluster.directory / "copy", "dropped").parent
    assert get_changes(client.publish(copy)) == {"dropped": "unchanged"}
    assert client.skill("dropped").source == str(first_source)
    assert get_changes(client.publish(write_skill(first_source, "kept", "def run(a): ..."))) == {"kept": "updated"}
    assert not client.publish(first_source).refused
    write_skill(first_source, "dropped", "def run(")
    assert client.publish(first_source, prune=True).removed == []
    (first_source / "dropped/SKILL.md").unlink()
    assert client.publish(first_source, prune=True, dry_run=True).removed == ["dropped"]
    assert len(client.skills()) == 3
    assert get_changes(client.publish(first_source, prune=True)) == {"kept": "unchanged"}
    assert [skill.name for skill in client.skills()] == ["kept", "t.kept"]
    assert get_changes(client.publish(second_source, take_over=True)) == {"kept": "updated"}


def test_a_git_url_is_the_same_source_as_its_checkout(cluster):
    origin = write_skill(cluster.directory / "origin", "s").parent
    for arguments in (
        "init -q -b v2",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -qm test",
        f"clone -q file://{origin} ../clone",
    ):
        subprocess.run(["git", *arguments.split()], cwd=origin, check=True)
    assert get_changes(cluster.client.publish(f"file://{origin}#v2")) == {"s": "new"}
    assert get_changes(cluster.client.publish(cluster.directory / "clone")) == {"s": "unchanged"}
    with pytest.raises(SkillqError, match="Cannot clone"):
        cluster.client.publish(f"file://{origin}#v3")


def test_archive_entries_cannot_escape_extraction_directory(cluster, tmp_path):
    (tmp_path / "private").write_text("private")
    with zipfile.ZipFile(tmp_path / "skills.zip", "w") as archive:
        for name, target in (("s/link", tmp_path / "private"), ("s/directory", tmp_path), ("s/directory/planted", "x")):
            link = zipfile.ZipInfo(name)
            link.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(link, str(target))
        for name in ("s\\SKILL.md", "../escaped", f"{tmp_path}/absolute", "__MACOSX/s/SKILL.md"):
            archive.writestr(name, "---\nname: s\n---")
    report = cluster.client.publish(tmp_path / "skills.zip")
    assert cluster.client.resources("s") == ["SKILL.md"]
    assert len(report.warnings) == 4
    assert all(warning.path.startswith(f"{tmp_path}/skills.zip/") for warning in report.warnings)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["private", "project", "skills.zip"]


def test_zip_bomb_is_rejected_before_extraction(cluster, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("s/SKILL.md", bytes(50 << 20))
    with pytest.raises(SkillqError, match="TOO_LARGE"):
        cluster.client.publish(tmp_path / "bomb.zip")
    with pytest.raises(SkillqError, match="readable zip"):
        cluster.client.publish(__file__)
