"""Loading and validating workflow files, and publishing them together with their skills."""

import json
import re
import subprocess
import textwrap

import pytest

from skillq import SkillqError
from skillq.loaders.skill_collection import get_starters_directory, load_collection
from skillq.workflows.validation.skill_resolver import SkillResolver
from skillq.workflows.validation.static_checks import validate_workflow
from tests.harness import SKILLQ, build_clean_environment, write_files, write_skill

STARTERS = [skill.manifest for skill in load_collection([get_starters_directory()]).skills]
ROWS = {"output": {"type": "object", "properties": {"rows": {"type": "array"}}}}
NEEDS_ROWS = {"properties": {"rows": {"type": "array"}, "top": {"type": "integer"}}, "required": ["rows"]}
VALID_WORKFLOW = """\
workflow: close
version: 1.10
steps:
  - id: load
    skill: load
  - id: use
    skill: use
    params: {top: 3}
    on_failure: {fallback_to: load, max_retries: 2}
"""


def list_errors(directory, content):
    write_skill(directory, "load", schema=ROWS)
    write_skill(directory, "use", schema=NEEDS_ROWS)
    write_skill(directory, "pay", at_most_once=True)
    collection = load_collection([write_files(directory, {"w.yaml": content})])
    resolver = SkillResolver([*STARTERS, *(skill.manifest for skill in collection.skills)])
    workflows = [skill for skill in collection.skills if skill.manifest.flow]
    assert list(resolver.resolve_references([workflow.manifest for workflow in workflows], use_catalog=False)) == []
    return collection.errors + [
        error
        for workflow in workflows
        for error in validate_workflow(workflow.manifest, workflow.path, resolver).errors
    ]


@pytest.mark.parametrize(
    ("steps", "expected_message"),
    [
        ("- id: a\n  skill: lode # here", 'No skill is named "lode". Did you mean "load"?'),
        ("- id: a\n  skill: load@2 # here", 'not "2"'),
        ("- id: a\n  skill: w # here", "leads back to w"),
        ("- id: first\n  skill: load\n  next: frist # here", 'there is no step "frist". Did you mean "first"?'),
        ("- {id: a, skill: load, next: end}\n- {id: b, skill: load} # here", "unreachable"),
        ("- {id: a, skill: load}\n- id: b\n  if: 'true'\n  then: a # here", "is a cycle"),
        ("- {id: a, skill: load, next: c} # here\n- {id: b, steps: [{id: c, skill: load}]}", "into or out of a branch"),
        ("- id: a\n  skill: load\n  on_failure:\n    fallback_to: b # here\n- {id: b, skill: load}", '"b" does not'),
        ("- id: a\n  if: 1 + # here\n  skill: load", "ends too early"),
        ("- id: a\n  if: ${{ true }} x # here\n  skill: load", "no text around it"),
        ("- id: a\n  skill: load\n  params:\n    x: 1\n    y: ${{ item }} # here", "It needs for_each"),
        ("- id: a\n  approve: ${{ steps.b.data }} # here\n- {id: b, skill: load}", "cannot have ended by then"),
        (
            "- id: p\n  parallel:\n  - {id: a, skill: load}\n  - {id: b, approve: '${{ steps.a }}'} # here",
            "cannot have ended",
        ),
        ("- {id: a, skill: load}\n- {id: b, approve: '${{ steps.a.rows }}'} # here", "under steps.a.data"),
        ("- {id: a, skill: load}\n- {id: b, approve: '${{ steps.a.data.row }}'} # here", 'Did you mean "rows"?'),
        (
            "- {id: a, skill: message.send, params: {text: x}}\n- {id: b, skill: use} # here",
            '"rows", which nothing supplies',
        ),
        ("- {id: a, skill: python.run} # here", "x-inherit"),
        ("- id: a\n  skill: use\n  params:\n    rows: []\n    tpo: 1 # here", 'Did you mean "top"?'),
        ("- id: a\n  skill: use\n  params:\n    top: many # here", "expected integer"),
        (
            "- {id: a, skill: load}\n- {id: b, skill: use, params: {top: '${{ steps.a.data.rows }}'}} # here",
            "as integer",
        ),
        ("- id: a\n  skill: pay\n  retries: 1 # here", "never run twice"),
        ("- {id: a, skill: load}\n- {id: a, skill: load} # here", "already used on line 3"),
        ("- id: a\n  skill: load\n  with: {} # here", 'Did you mean "params"?'),
        ("- id: a\n  skill: load\n  max_parallel: 2 # here", "needs for_each"),
        ("- id: a\n  skill: load\n  retries: many # here", "retries: expected `int"),
        ("- id: a\n  if: # here\n  skill: load", "if has no value"),
        ("- id: a # here\n  skill: load\n  approve: x", "both skill and approve"),
        ("- skill: load # here", "needs an id"),
        ("- {id: a, skill: load, params: {x: ${{ input.x }}}} # here", "quotation marks"),
        ("- {id: a, skill: load}\n---\nworkflow: other # here", "second document"),
    ],
    ids=lambda text: text[-24:],
)
def test_invalid_workflow_is_reported_at_the_line_of_the_mistake(tmp_path, steps, expected_message):
    text = f"workflow: w\nsteps:\n{steps}\n"
    (diagnostic,) = list_errors(tmp_path, text)
    assert expected_message in diagnostic.message
    assert diagnostic.path.endswith("w.yaml")
    assert diagnostic.line == text[: text.index("# here")].count("\n") + 1


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + VALID_WORKFLOW.replace("\n", "\r\n").encode(),
        f"# A title\n\n---\n{VALID_WORKFLOW}\n...\n".encode(),
        VALID_WORKFLOW.replace("workflow", "Workflow")
        .replace("on_failure", "on-failure")
        .replace("id:", "ID:")
        .encode(),
        f"```yaml\n{VALID_WORKFLOW}```\n".encode(),
        textwrap.indent(VALID_WORKFLOW, "  ").replace("2}", "'2'}").encode(),
    ],
    ids=range(5),
)
def test_workflow_loads_equally_with_a_bom_code_fence_indent_or_key_case(tmp_path, content):
    def load_steps(text):
        (skill,) = load_collection([write_files(tmp_path, {"w.YML": text})]).skills
        return skill.manifest.version, [(step.id, step.params, step.on_failure) for step in skill.manifest.flow.steps]

    assert load_steps(content) == load_steps(VALID_WORKFLOW)
    assert load_steps(content)[0] == "1.10"


def test_other_yaml_is_ignored_and_unreadable_workflows_are_reported(tmp_path):
    assert list_errors(tmp_path, "workflow:\n  rules: []\n") == list_errors(tmp_path, "a: [") == []
    assert "UTF-8" in list_errors(tmp_path, VALID_WORKFLOW.encode("utf-16"))[0].message
    too_many_steps = "workflow: w\nsteps:\n" + "".join(f"- {{id: s{n}, skill: load}}\n" for n in range(501))
    assert "at most 500 steps" in list_errors(tmp_path, too_many_steps)[0].message


def test_check_prints_data_flow_and_show_prints_the_flowchart(cluster):
    write_skill(cluster.directory / "skills", "load", schema=ROWS)
    write_skill(cluster.directory / "skills", "use", schema=NEEDS_ROWS)
    write_files(
        cluster.directory, {"skills/close.yaml": VALID_WORKFLOW + "  - {id: ok, if: 'size(\"<b>\") > 1', then: end}\n"}
    )
    checked = subprocess.run(
        [*SKILLQ, "skills", "check", "close"],
        cwd=cluster.directory,
        env=build_clean_environment(),
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0
    assert re.search(r"use +rows ← load", checked.stdout)
    assert cluster.run_cli("publish").returncode == 0
    flowchart = cluster.run_cli("skills", "show", "close").stdout.partition("```mermaid\n")[2]
    assert flowchart.startswith("flowchart TD\n")
    assert 's2 -.->|"on failure, up to 2x"| s1' in flowchart
    assert "s3 -->|yes| done" in flowchart
    assert "<b>" not in flowchart


def test_publish_rejects_an_invalid_workflow_and_a_skill_that_would_break_one(cluster):
    directory, client = cluster.directory / "skills", cluster.client

    def list_publish_errors():
        return [diagnostic.message for diagnostic in client.publish(directory).refused]

    write_files(
        directory, {"close.yaml": VALID_WORKFLOW, "outer.yaml": "workflow: outer\nsteps: [{id: a, skill: close}]"}
    )
    write_skill(directory, "load", schema=ROWS, version="1.0")
    assert len(list_publish_errors()) == 2
    assert [skill.name for skill in client.skills()] == ["load"]
    write_skill(directory, "use", schema=NEEDS_ROWS, version="1.0")
    assert list_publish_errors() == []

    breaking = write_skill(directory, "use", schema=NEEDS_ROWS | {"required": ["rows", "mode"]}, version="2.0")
    write_skill(directory, "load", schema=ROWS, version="1.1")
    assert "would break the workflow close" in client.publish(breaking).refused[0].message
    assert any('"mode"' in message for message in list_publish_errors())
    assert [client.skill(name).version for name in ("load", "use")] == ["1.1", "1.0"]
    assert (
        "still uses load"
        in json.loads(cluster.run_cli("skills", "remove", "load", "--json").stdout)["error"]["message"]
    )

    write_files(directory, {"close.yaml": VALID_WORKFLOW.replace("1.10", "1.11").replace("skill: use", "skill: use@1")})
    assert list_publish_errors() == []
    assert client.skill("use").version == "2.0"


def test_namespace_is_added_to_the_skill_references_of_a_workflow(cluster):
    directory = write_files(cluster.directory / "theirs", {"close.yaml": VALID_WORKFLOW})
    write_skill(directory, "load", schema=ROWS)
    write_skill(directory, "use", schema=NEEDS_ROWS)
    assert not cluster.client.publish(directory, namespace="x").refused
    assert cluster.client.skill("x.close").calls == ["x.load", "x.use"]
    with pytest.raises(SkillqError, match="SKILL_NOT_FOUND"):
        cluster.client.submit("close")


def test_large_yaml_file_of_another_tool_is_ignored_when_the_size_limit_splits_a_character(tmp_path):
    assert list_errors(tmp_path, "a: x" + "年" * 400_000 + "\n") == []
    assert list_errors(tmp_path, "a: xy" + "年" * 400_000 + "\n") == []
