"""What a sandboxed program finds in its working directory, and which files are returned from it."""

import pytest

from tests.harness import write_skill

SKILL_FILES = {
    "assets/word.txt": "asset",
    "references/guide.md": "guide",
    "scripts/count.py": "import os\nprint(sorted(os.listdir('.')))",
    "scripts/walk.py": '"""Usage: python scripts/walk.py"""\nimport pathlib\nprint(sorted(map(str, pathlib.Path().rglob("*"))))',
    "scripts/by_argument.py": "import os, sys\nprint(sorted(os.listdir(sys.argv[1])))",
    "scripts/beside.py": "import os, pathlib\n(pathlib.Path(__file__).parents[1] / 'assets' / 'word.txt').read_text()\nprint(sorted(os.listdir()))",
    "scripts/count.sh": "# See references/guide.md\necho \"['$(ls | paste -sd, | sed \"s/,/', '/g\")']\"",
    "scripts/count.js": "console.log(`['${require('fs').readdirSync('.').join(\"', '\")}']`)",
    "scripts/read.py": "import sys\nprint(open(sys.argv[1]).read())",
    "scripts/computed.py": "print(open('/'.join(['ass' + 'ets', 'word.txt'])).read())",
    "scripts/list_and_read.py": "import glob\nglob.glob('*.csv')\nprint(open('assets/word.txt').read())",
    "scripts/chain.sh": "python3 scripts/list_and_read.py",
    "scripts/variable.sh": 'cat "${CLAUDE_SKILL_DIR}/assets/word.txt"; echo',
    "scripts/tee.sh": "exec > >(sleep 0.05; tee log.txt); echo text",
    "scripts/abandon.sh": "(echo first; sleep 60; echo second) > partial.txt &",
    "scripts/crlf.sh": b'#!/bin/bash\r\nsource "$(dirname "$0")/names.inc"\r\necho text > "$NAME.txt"\r\n',
    "scripts/names.inc": b"NAME=report\r\n",
    "scripts/crlf_child.sh": b"./scripts/crlf_tool.py\r\n",
    "scripts/crlf_tool.py": b"#!/usr/bin/env python3\r\nprint('asset')\r\n",
}
INPUT_FILES = {"a.csv": b"1", "b.csv": b"2", "c.csv": b"3"}


@pytest.fixture(scope="module")
def skill(shared_cluster):
    return shared_cluster.add_skill("working-files", None, files=SKILL_FILES)


@pytest.mark.parametrize("script", ["count.py", "walk.py", "by_argument.py", "beside.py", "count.sh", "count.js"])
def test_script_that_lists_working_directory_sees_only_input_files(client, skill, script):
    assert client.run_script(skill, script, ["."], files=INPUT_FILES).stdout == f"{list(INPUT_FILES)}\n"


@pytest.mark.parametrize(
    "command",
    [
        "read.py assets/word.txt",
        "read.py ${CLAUDE_SKILL_DIR}/assets/word.txt",
        "computed.py",
        "list_and_read.py",
        "chain.sh",
        "variable.sh",
        "crlf_child.sh",
    ],
)
def test_paths_into_skill_resolve(client, skill, command):
    script, *arguments = command.split()
    result = client.run_script(skill, script, arguments, files=INPUT_FILES)
    assert result.stdout == "asset\n", result
    assert not result.files


def test_skill_directory_variable_is_expanded_in_instructions(shared_cluster):
    document = "---\nname: variable\ndescription: Test\n---\nRun ${CLAUDE_SKILL_DIR}/a.py"
    shared_cluster.add_skill("variable", None, files={"SKILL.md": document})
    assert shared_cluster.client.instructions("variable") == "Run /skill/a.py"


def test_background_process_finishes_its_output_or_is_reported(client, skill):
    finished = client.run_script(skill, "tee.sh")
    assert (finished.stdout, finished.stderr) == ("text\n", "")
    assert [(file.name, file.size) for file in finished.files] == [("log.txt", 5)]
    assert "killed background processes" in client.run_script(skill, "abandon.sh").stderr


def test_shell_script_with_crlf_runs_as_with_lf(client, skill):
    result = client.run_script(skill, "crlf.sh")
    assert [(file.name, file.size) for file in result.files] == [("report.txt", 5)]


@pytest.mark.parametrize(
    ("script", "source"),
    [
        ("a.sh", "bash scripts/create"),
        ("a.sh", 'sh -e "$(dirname "$0")/create" scripts/data'),
        ("a.sh", "bash < scripts/create"),
        ("a.sh", "echo other.sh scripts/data \\\n  scripts/data\nbash scripts/create"),
        ("a.sh", "true && ./scripts/create"),
        ("a.sh", "bash scripts/indirect"),
        ("a.py", "import subprocess\nsubprocess.run(['bash', 'scripts/create'])"),
    ],
)
def test_crlf_file_without_extension_runs_as_with_lf_when_passed_to_shell(shared_cluster, script, source):
    files = {
        f"scripts/{script}": source,
        "scripts/create": b"cp /skill/scripts/data c.txt\r\n",
        "scripts/data": b"1\r\n",
    }
    if "indirect" in source:
        files["scripts/indirect"] = b". scripts/create\r\n"
    result = shared_cluster.client.run_script(shared_cluster.add_skill("crlf-operand", None, files=files), script)
    assert [(file.name, file.size) for file in result.files] == [("c.txt", 3)], result


def test_edit_of_stored_input_through_memory_mapping_is_returned(cluster):
    cluster.write_config('[files]\nurl = "files"\nabove_mb = 1')
    code = "import numpy\ndef run():\n    view = numpy.memmap('edited', mode='r+')\n    view[0] = int(view[0]) + 7"
    cluster.add_skill("edit", code)
    cluster.start_worker()
    size = 20 << 20
    result = cluster.client.run("edit", files={"edited": bytes(size), "untouched": bytes(size)})
    assert [file.name for file in result.files] == ["edited"]
    assert cluster.client.job(result.job_id).read_file("edited") == b"\7" + bytes(size - 1)
    # The file store's index outlives the jobs.
    cluster.server.client.delete(*cluster.server.client.keys(cluster.get_key("blob*")))


def test_changes_are_detected_by_content_and_not_by_timestamp(run_in_sandbox):
    body = """before = os.stat('edited')
open('edited', 'w').write('new')
os.utime('edited', ns=(before.st_atime_ns, before.st_mtime_ns))
os.rename('first', 'swap'); os.rename('second', 'first'); os.rename('swap', 'second')
os.utime('touched')"""
    result = run_in_sandbox(body, files={"edited": b"old", "first": b"1", "second": b"2", "touched": b"3"})
    assert [file.name for file in result.files] == ["edited", "first", "second"]


def test_link_to_output_is_returned_and_other_entries_are_reported(run_in_sandbox, client):
    body = """os.mkdir('runs'); open('runs/1.txt', 'w').write('text')
os.symlink('runs/1.txt', 'relative'); os.symlink(os.path.abspath('relative'), 'absolute')
os.symlink('/etc/passwd', 'outside'); os.symlink('loop', 'loop'); os.symlink('runs', 'directory'); os.mkfifo('pipe')"""
    result = run_in_sandbox(body)
    contents = {file.name: client.job(result.job_id).read_file(file.name) for file in result.files}
    assert contents == dict.fromkeys(["absolute", "relative", "runs/1.txt"], b"text")
    assert [line.split('"')[1] for line in result.stderr.splitlines()] == ["directory", "loop", "outside", "pipe"]


def test_non_ascii_file_names_work_when_worker_locale_is_ascii(cluster):
    script = "import os\nopen('结果.txt', 'w').write(open('资料/表.txt').read() + open('输入.txt').read())\nos.symlink('结果.txt', '链接')"
    directory = write_skill(cluster.directory / "skills", "names", None, files={"脚本.py": script, "资料/表.txt": "表"})
    cluster.client.publish(directory)
    cluster.start_worker(LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    result = cluster.client.run_script("names", "脚本.py", files={"输入.txt": "入".encode()}, timeout=30)
    contents = {file.name: cluster.client.job(result.job_id).read_file(file.name).decode() for file in result.files}
    assert contents == {"结果.txt": "表入", "链接": "表入"}, result
