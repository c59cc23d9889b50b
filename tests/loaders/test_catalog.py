"""Loading skills from directories and modules, and resolving their names and versions in the catalog."""

import json
import os

import pytest

from skillq import SkillqError
from skillq.config import Config
from skillq.loaders import front_matter
from skillq.loaders.skill_collection import load_collection
from skillq.loaders.yaml_parser import DuplicateKeyError
from tests.harness import wait_until, write_files, write_skill

RUN_SOURCE = "def run(text: str, top=5, extra=None): ..."
DOCUMENT = (
    "---\nname: a.b\ndescription: Count words\nversion: 1.10\ntags: [x, no]\nlimits: {timeout_s: 0.50}\n---\nBody\n"
)


def load_files(tmp_path, files):
    return load_collection([write_files(tmp_path / "skill", files)])


@pytest.mark.parametrize(
    "text",
    [
        DOCUMENT,
        "\ufeff" + DOCUMENT.replace("\n", "\r\n"),
        DOCUMENT.replace("\n", "\r"),
        "\n\n" + DOCUMENT.replace("---\n", "---  \n"),
        DOCUMENT.replace("name:", "Name:").replace("[x, no]", "x, no"),
        DOCUMENT.replace("Count words", ">\n  Count\n  words"),
    ],
)
def test_skill_md_loads_equally_with_any_bom_line_ending_or_key_case(tmp_path, text):
    (skill,) = load_files(tmp_path, {"SKILL.md": text.encode(), "run.py": RUN_SOURCE}).skills
    manifest = skill.manifest
    assert (manifest.name, manifest.description, manifest.version, manifest.tags) == (
        "a.b",
        "Count words",
        "1.10",
        ["x", "no"],
    )
    assert manifest.limits.timeout_s == 0.5


@pytest.mark.parametrize("expected_text", ["Use when: asked", "a --- b", '"Quoted" then more', "[beta] Counts"])
def test_description_that_is_invalid_yaml_loads_as_text(tmp_path, expected_text):
    (skill,) = load_files(
        tmp_path, {"SKILL.md": DOCUMENT.replace("Count words", expected_text), "run.py": RUN_SOURCE}
    ).skills
    assert (skill.manifest.description, skill.manifest.tags) == (expected_text, ["x", "no"])


ALIAS_BOMB = "a: &a [x, x]\n" + "".join(
    f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else '*a'] * 9)}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("files", "expected_text"),
    [
        ({"SKILL.md": "---\nname: a b\n---"}, "SKILL.md:2: name: use letters"),
        (
            {"SKILL.md": "---\nname: a\nlimits: {memory: 1}\n---"},
            'SKILL.md:3: limits: no limit is called "memory". Did you mean',
        ),
        ({"SKILL.md": "---\nname: a\nlimits: {timeout_s: 1\n---"}, "bad YAML"),
        ({"SKILL.md": "---\nname: a\nconfrim: true\n---"}, 'Did you mean "confirm"'),
        ({"SKILL.md": "---\nname: a\nconfirm: sure\n---"}, "SKILL.md:3: confirm: expected `bool`"),
        ({"SKILL.md": "---\nname: a\ntimeout_s: 5\n---"}, "limits: {timeout_s"),
        ({"SKILL.md": "---\nname: a\nrate: often\n---"}, "10/s"),
        ({"SKILL.md": "---\nname: a\nretries: 1\nat_most_once: yes\n---"}, "both"),
        ({"SKILL.md": "---\nname: a\nname: b\n---"}, "appears twice"),
        ({"SKILL.md": "---\nname: a\n"}, "no closing"),
        ({"SKILL.md": "# Title\n---\nconfirm: true\n---"}, "no front matter"),
        ({"SKILL.md": f"---\nname: a\n{ALIAS_BOMB}---"}, "aliases are expanded"),
        ({"SKILL.md": "---\nname: a\ntags: " + "[" * 50000 + "\n---"}, "nest"),
        ({"SKILL.md": DOCUMENT.encode("utf-16")}, "not UTF-8"),
        ({"run.py": "def run(:\n"}, "run.py:1:"),
        ({"run.py": "def main(): ...\n"}, "no function called run"),
        ({"schema.json": '{\n"input": {},\n}'}, "schema.json:3: bad JSON"),
        ({"schema.json": '{"input": {"properties": {\n"a": {\n"type": "text"}}}}'}, "schema.json:3: bad input schema"),
        ({"schema.json": '{"inputSchema": {}}'}, 'Did you mean "input"'),
        ({"schema.json": '{"output": {"items": {"pattern": "^(?=(a|aa)+$)"}}}'}, "exponential time"),
        ({"schema.json": '{"type": "array"}'}, "must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_skill_is_rejected_with_its_location_and_others_load(tmp_path, files, expected_text):
    write_skill(tmp_path, "sound")
    write_files(tmp_path / "broken", {"SKILL.md": DOCUMENT, "run.py": RUN_SOURCE} | files)
    collection = load_collection([tmp_path])
    assert [skill.manifest.name for skill in collection.skills] == ["sound"]
    assert expected_text in str(*collection.errors)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_schema_file_without_sections_is_the_input_schema(tmp_path, encoding):
    schema = {"type": "object", "properties": {"input": {"type": "string"}}}
    (skill,) = load_files(
        tmp_path, {"SKILL.md": DOCUMENT, "run.py": RUN_SOURCE, "schema.json": json.dumps(schema).encode(encoding)}
    ).skills
    assert skill.manifest.input == schema


def test_input_schema_is_inferred_from_the_signature_without_a_schema_file(tmp_path):
    (skill,) = load_files(tmp_path, {"SKILL.md": DOCUMENT, "run.py": RUN_SOURCE}).skills
    fields = {"text": {"type": ["string"]}, "top": {"type": ["number"]}, "extra": {}}
    assert skill.manifest.input == {"type": "object", "properties": fields, "required": ["text"]}


def test_different_skills_with_one_name_are_both_rejected(tmp_path):
    first, second = write_skill(tmp_path / "a", "twin"), write_skill(tmp_path / "b", "twin", "def run(): ...")
    collection = load_collection([tmp_path])
    assert collection.skills == []
    assert len(collection.errors) == 2
    assert all(str(first) in str(diagnostic) and str(second) in str(diagnostic) for diagnostic in collection.errors)


def test_bundle_excludes_secrets_and_links_outside_the_root(tmp_path):
    write_files(tmp_path, {"private": "x", "library/shared.py": "y"})
    directory = write_skill(
        tmp_path / "library", "a", files={".env": "KEY=1", "samples/a.json": "{}", ".git/config": ""}
    )
    for name, target in {"out": "../../private", "shared.py": "../shared.py", "loop": ".", "gone": "nowhere"}.items():
        (directory / name).symlink_to(target)
    os.mkfifo(directory / "pipe")
    (skill,) = load_collection([tmp_path / "library"]).skills
    assert sorted(skill.bundle.files) == ["SKILL.md", "run.py", "shared.py"]
    assert sorted(os.path.basename(warning.path) for warning in skill.warnings) == [".env", "gone", "out"]


def test_job_runs_the_version_that_was_latest_at_submission(cluster):
    client = cluster.client
    cluster.add_skill("v", "def run(): return 1", version="1.2.0")
    early_job = client.submit("v")
    cluster.add_skill("v", "def run(): return 2", version="1.10.0")
    cluster.add_skill("v", "def run(n: int): return n", version="2.0.0")
    cluster.start_worker()
    assert early_job.result().data == 1
    assert [client.run("v", {"n": 3}).data, client.run("v@1").data, client.run("v@1.2.0").data] == [3, 2, 1]


def test_publish_rejects_changed_content_under_the_same_version(cluster):
    cluster.add_skill("v", version="1")
    assert cluster.client.publish(cluster.directory / "skills/v").skills[0].change == "unchanged"
    report = cluster.client.publish(write_skill(cluster.directory / "skills", "v", "def run(): ...", version="1"))
    assert report.skills == []
    assert "Raise its version" in report.refused[0].message


def test_alias_of_two_skills_is_an_error_until_one_drops_it(cluster):
    for name in ("one", "two"):
        cluster.add_skill(name, aliases=["both"])
    with pytest.raises(SkillqError, match="could mean one or two"):
        cluster.client.skill("both")
    cluster.add_skill("one")
    assert cluster.client.skill("both").name == "two"


def test_invalid_functions_are_logged_and_valid_ones_run(cluster):
    functions = """
        import skillq, socket
        @skillq.skill
        def sound(): return 1
        @skillq.skill
        def untyped(s: socket.socket): ...
        @skillq.skill(timeout=1)
        def misspelt(): ...
    """
    write_files(cluster.directory, {"a.py": functions, "b.py": "import nothing", "skillq.toml": 'modules = ["b", "a"]'})
    worker = cluster.start_worker()
    assert cluster.client.run("sound").data == 1
    assert all(location in worker.log for location in ("a.py:5", "a.py:7", "b.py:1"))


def test_job_stays_queued_without_an_attempt_until_a_worker_has_its_function(cluster):
    old_worker = cluster.start_worker()
    cluster.write_config(functions="import skillq\n@skillq.skill\ndef add(x: int): return -x")
    assert cluster.run_cli("publish").returncode == 0
    job = cluster.client.submit("add", {"x": 1})
    assert cluster.client.run("echo", {"value": 1}).data == 1
    assert (job.result(timeout=0.5).status, job.info().attempts) == ("queued", 0)
    assert "No worker has version" in cluster.run_cli("jobs", "show", job.id).stderr
    new_worker = cluster.start_worker()
    assert (job.result().data, job.result().attempts) == (-1, 1)

    new_worker.stop()  # A rollback: only the old code is served now, so the name returns to it.
    wait_until(lambda: "a" in cluster.client.skill("add").input["properties"])
    assert cluster.client.run("add", {"a": 1}).data == 2
    assert old_worker.running


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("modlues = []", "Unknown setting `modlues`"),
        ("[grants.a.b]\nnetwork = []", "quote it"),
        ("skills = [", "skillq.toml"),
    ],
)
def test_invalid_config_error_names_the_cause(tmp_path, text, expected_text):
    with pytest.raises(SkillqError, match=expected_text):
        Config.load(write_files(tmp_path, {"skillq.toml": text}))


def test_config_with_a_bom_and_crlf_loads(tmp_path):
    assert Config.load(write_files(tmp_path, {"skillq.toml": b'\xef\xbb\xbfskills = "a"\r\n'})).skills == ["a"]


def test_front_matter_that_a_json_library_quoted_keeps_its_emoji():
    document = front_matter.parse_document(f"---\nname: a\nicon: {json.dumps('🦊')}\n---\n".encode())
    assert document.fields == {"name": "a", "icon": "🦊"}


def test_starting_worker_cannot_remove_confirm_by_changing_the_signature(cluster):
    cluster.write_config(functions="import skillq\n@skillq.skill(confirm=True)\ndef pay(order): return 1")
    assert cluster.run_cli("publish").returncode == 0
    cluster.write_config(functions="import skillq\n@skillq.skill\ndef pay(order, count=0): return 2")
    worker = cluster.start_worker()
    assert cluster.client.skill("pay").confirm
    assert cluster.client.submit("pay", {"order": 1}).status() == "waiting"
    assert "function_warning" in worker.log


def test_name_does_not_return_to_a_version_without_confirm_when_workers_stop(cluster):
    cluster.write_config(functions="import skillq\n@skillq.skill\ndef pay(order): return 1")
    cluster.start_worker()
    cluster.write_config(functions="import skillq\n@skillq.skill(confirm=True)\ndef pay(order, count=0): return 2")
    cluster.start_worker().stop()
    cluster.write_config(functions="import skillq\n@skillq.skill\ndef pay(order): return 1")
    cluster.start_worker()
    assert cluster.client.skill("pay").confirm
    assert cluster.client.submit("pay", {"order": 1}).status() == "waiting"


def test_duplicate_key_in_front_matter_is_not_read_as_text():
    with pytest.raises(DuplicateKeyError) as error:
        front_matter.parse_document(b"---\nname: a\nmetadata: x\nauthor:\n  id: 1\n  id: 2\n---\n")
    assert error.value.line == 6
