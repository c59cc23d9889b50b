"""The manual's examples run as shown, and the names, paths and links that it cites exist."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

from skillq.cli import main
from skillq.config import Config
from skillq.errors import ERROR_CODES
from skillq.limits import LimitOverrides
from tests.harness import SKILLQ, build_clean_environment, find_free_port, write_files

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def list_code_blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [block for page in PAGES for block in re.findall(pattern, page.read_text(), re.M | re.S)]


def find_python_fragment(text):
    """Return the first `py` block that contains `text`. Unlike a `python` block, it is not a complete program."""
    return next(block for block in list_code_blocks("py") if text in block)


def find_source_path(path):
    """Return `path` resolved against the repository or the skillq package, or None if it exists in neither."""
    candidates = [ROOT / path, ROOT / "orchestrator/skillq" / path]
    return next((candidate for candidate in candidates if candidate.exists()), None)


def build_tutorial_script(redis_port, flower_port):
    """Return a shell script that writes the tutorial's files and runs its commands, in the order of the page."""
    tutorial = (ROOT / "docs/tutorial.md").read_text().replace("6390", str(redis_port))
    tutorial = tutorial.replace("5555", str(flower_port))
    # Stands for the reader, who opens Flower in a browser.
    query_flower = (
        f"until curl -sf --noproxy '*' -u admin:tutorial 'http://127.0.0.1:{flower_port}/workers?json=1'"
        " | grep -q second; do sleep 0.5; done\n"
    )
    commands = []
    for language, path, body in re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', tutorial, re.M | re.S):
        if path:
            commands.append(f"cat > {path} <<'END_OF_FILE'\n{body}END_OF_FILE\n")
        elif language == "sh":
            commands.append(body)
        if "skillq flower" in body:
            commands.append(query_flower)
    return "".join(commands)


def test_complete_examples_run_as_shown(tmp_path):
    def run_command(*argv):
        return subprocess.check_output(argv, cwd=tmp_path, env=build_clean_environment(), text=True)

    console_examples = re.findall(r"^\$ skillq (.*)\n([^$]*)", "".join(list_code_blocks("console")), re.M)
    workflows = [block for block in list_code_blocks("yaml") if block.startswith("workflow:")]
    programs = list_code_blocks("python")
    assert len(programs) >= 2
    try:
        for command, expected_output in console_examples:
            output = run_command(*SKILLQ, *shlex.split(command))
            if expected_output:
                assert output == expected_output
        write_files(tmp_path / "skills", {f"{index}.yaml": workflow for index, workflow in enumerate(workflows)})
        assert "3 skills loaded: 0 errors" in run_command(*SKILLQ, "skills", "check")
        for program in programs:
            run_command(sys.executable, "-c", program)
    finally:
        run_command(*SKILLQ, "down")


def test_tutorial_commands_run_as_shown(tmp_path):
    redis_port = find_free_port()
    environment = build_clean_environment()
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    argv = ["bash", "-e", "-c", build_tutorial_script(redis_port, flower_port=find_free_port())]
    with subprocess.Popen(
        argv, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as shell:
        try:
            output, _ = shell.communicate(timeout=100)
        finally:
            if shell.returncode != 0:  # The script did not reach its own cleanup.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
                subprocess.run(["redis-cli", "-p", str(redis_port), "shutdown", "nosave"], capture_output=True)

    assert shell.returncode == 0
    assert '{\n  "total": "25.00"\n}' in output
    assert output.count("Total: 25.00\nNo lines: EMPTY\nInvalid amount: INVALID_INPUT\n16 invoices in ") == 2


def test_fragments_run_with_the_skills_and_files_that_they_name(cluster, monkeypatch):
    module = f"import skillq\nOrder = None\n{find_python_fragment('orders.lookup')}"
    write_files(cluster.directory, {"shop.py": module, "in.mp4": "film", "tests/a.pdf": "12.50"})
    cluster.write_config(functions=cluster.directory / "shop.py")
    client = cluster.client
    client.publish("starters")
    cluster.add_skill("rows.trim", f"import skillq\n{find_python_fragment('skillq.call(')}", calls=["data.clean"])
    cluster.add_skill("invoice.parse", "def run(): return {'total': open('a.pdf').read()}")
    cluster.add_skill("video.cut", "def run(): open('cut.mp4', 'w').write(open('in.mp4').read()[:2])")
    cluster.add_skill("my-skill", None, files={"scripts/report.py": "import sys; print(open(sys.argv[1]).read())"})
    cluster.start_worker()
    monkeypatch.chdir(cluster.directory)

    namespace = {"client": client, "Path": Path}
    for text in ("video.cut", "run_script", "def test_totals"):
        exec(find_python_fragment(text), namespace)
    assert Path("out/cut.mp4").read_text() == "fi"
    assert namespace["result"].stdout == "id\n1\n\n"
    namespace["test_totals"](client)
    assert client.run("orders.lookup", {"order_id": "7"}).ok
    assert client.run("rows.trim", {"rows": [{"a": " x "}]}).data == [{"a": "x"}]


def test_toml_examples_are_valid_and_show_the_actual_defaults():
    configs = [msgspec.convert(tomllib.loads(block), Config) for block in list_code_blocks("toml")]
    documented = next(config for config in configs if config.skills)
    actual = Config()
    assert documented.worker == actual.worker
    assert documented.retention == actual.retention
    assert documented.local == actual.local
    limits_above_ceiling = LimitOverrides(*[10**6] * 6)
    assert documented.get_limits("s", limits_above_ceiling) == actual.get_limits("s", limits_above_ceiling)


def test_every_documented_command_is_accepted_by_the_parser():
    lines = "".join(list_code_blocks("sh")).replace("\\\n", " ")
    commands = re.findall(r"(?:^|[(|&] ?)skillq ([^\n|&>)]*)", lines, re.M)
    assert len(commands) > 25
    for command in commands:
        assert main.parse_arguments(shlex.split(command, comments=True)).command


def test_jobs_page_lists_exactly_the_built_in_error_codes():
    first_cells = re.findall(r"^\| (`[A-Z_]+`.*?) \|", (ROOT / "docs/jobs.md").read_text(), re.M)
    assert set(re.findall("[A-Z_]+", " ".join(first_cells))) == set(ERROR_CODES)


def test_design_page_lists_the_layers_of_the_import_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = next(contract["layers"] for contract in contracts if contract.get("containers") == ["skillq"])
    section = (ROOT / "docs/design.md").read_text().partition("### Layers\n")[2].partition("\n## ")[0]
    package_cells = re.findall(r"^\|[\w ]+\| (`.*?) \|", section, re.M)
    assert [set(re.findall(r"\w+", cell)) for cell in package_cells] == [set(layer.split(" | ")) for layer in layers]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/design.md"])
def test_cited_source_paths_exist(page):
    paths = re.findall(r"`([\w.]+/[\w./]*|\w+\.(?:py|txt|toml|yml|md))`", (ROOT / page).read_text())
    assert paths
    assert [path for path in paths if path != "skillq.toml" and not find_source_path(path)] == []


def test_entry_points_in_the_path_of_a_job_are_defined_in_their_files():
    rows = re.findall(r"\| `([\w/]+\.py)`[^|]*\| `(\w+)` \|$", (ROOT / "CONTRIBUTING.md").read_text(), re.M)
    assert rows
    for path, name in rows:
        assert re.search(rf"(def|class) {name}\b", find_source_path(path).read_text()), f"{path} does not define {name}"
