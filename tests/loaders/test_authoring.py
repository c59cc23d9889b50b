"""Authoring tools: `skills check`, `skills test`, the pytest fixture, hooks and Django projects."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from skillq.authoring.skill_lint import lint_skill
from skillq.loaders.skill_collection import load_collection
from tests.harness import SKILLQ, build_clean_environment, write_files, write_skill

REPOSITORY_ROOT = Path(__file__).parents[2]
VALID_FILES = {
    "SKILL.md": "---\nname: text.cut\ndescription: Cut a text. Use when it is too long. Takes a text and a length.\n---\n",
    "run.py": "\ndef run(text: str, length: int = 9): return text[:length]\n",
    "schema.json": """{"input": {"required": ["text"], "properties": {
        "text": {"type": "string", "description": "What to cut", "maxLength": 99},
        "length": {"type": "integer", "description": "How much to keep", "minimum": 0}}}, "output": {"type": "string"}}""",
    **{
        f"samples/{n}.json": json.dumps({"input": {"text": "abcde", "length": n}, "output": "abcde"[:n]})
        for n in range(5)
    },
}


def run_cli(directory, *arguments):
    return subprocess.run(
        [*SKILLQ, *arguments], cwd=directory, env=build_clean_environment(), capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("run.py", "", "", None),
        ("run.py", ", length: int = 9", "", 'error run.py:2: the schema has "length"'),
        ("run.py", "str,", "str, more,", 'error run.py:2: run needs "more"'),
        ("run.py", " = 9", "", 'error run.py:2: run needs "length", but the schema neither'),
        ("run.py", "int", "list", "error run.py:2: run takes"),
        ("SKILL.md", "text.cut", "helper", 'warning SKILL.md:2: "helper" is vague'),
        ("SKILL.md", "text.cut", "process_data", 'warning SKILL.md:2: "process_data" is vague'),
        ("SKILL.md", "Use when", "Good if", "warning SKILL.md:3: the description does not say"),
        (
            "SKILL.md",
            "description: ",
            "description: |\n" + "  More.\n" * 40 + "  ",
            "warning SKILL.md:3: the description has 41 lines",
        ),
        (
            "SKILL.md",
            "a length.",
            "a length. Set `ellipsis` to mark the cut.",
            'warning SKILL.md:3: the description promises "ellipsis"',
        ),
        ("SKILL.md", "a length.", "a language.", 'warning SKILL.md:3: the description promises "a language"'),
        (
            "SKILL.md",
            "length.\n",
            "length.\nexamples: [{query: a, input: {length: 1}}]\n",
            "error SKILL.md:4: example 1 breaks",
        ),
        (
            "schema.json",
            '"description": "How much to keep", ',
            "",
            'warning schema.json:3: "length" has no description',
        ),
        ("schema.json", ', "maxLength": 99', "", 'warning schema.json:2: "text" has no constraint'),
        ("schema.json", '"minimum": 0', '"minimum": 0, "default": -1', "error schema.json:3: the default"),
        ("samples/1.json", '"length"', '"size"', "error samples/1.json:1: the sample breaks"),
        (
            "samples/1.json",
            '"output": "a"',
            '"output": 1',
            "error samples/1.json:1: the sample breaks the schema. Its output",
        ),
        ("samples/1.json", '"output"', '"files": ["../../x"], "output"', "error samples/1.json: there is no file"),
        ("samples/1.json", None, None, "warning SKILL.md:2: samples/ has 4"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_lint_reports_each_mistake_at_its_line(tmp_path, file, old, new, expected):
    files = {
        name: text.replace(old, new) if name == file else text
        for name, text in VALID_FILES.items()
        if name != file or old is not None
    }
    (skill,) = load_collection([write_files(tmp_path / "s", files | {"../x": ""})]).skills
    results = [f"{level} {str(diagnostic).removeprefix(f'{tmp_path}/s/')}" for level, diagnostic in lint_skill(skill)]
    assert [line[: len(expected or line)] for line in results] == ([expected] if expected else [])


def test_starters_have_no_diagnostics_and_pass_their_samples():
    assert run_cli(REPOSITORY_ROOT, "skills", "check", "--strict").stdout.endswith(
        "\n10 skills loaded: 0 errors, 0 warnings.\n"
    )
    assert run_cli(REPOSITORY_ROOT, "skills", "test").stdout.endswith("\n50 passed.\n")


def test_new_skill_can_be_checked_tested_and_recorded_from_the_cli(tmp_path):
    run_cli(tmp_path, "init")
    assert run_cli(tmp_path, "skills", "check", "--strict").returncode == 0
    assert run_cli(tmp_path, "skills", "new", "text.measure").returncode == 0
    assert run_cli(tmp_path, "skills", "new", "text.measure").returncode == 1
    checked = run_cli(tmp_path, "skills", "check", "text.measure")
    assert checked.returncode == 0
    assert "skills/text.measure/SKILL.md:3: warning: the description still has" in checked.stdout
    directory = tmp_path / "skills/text.measure"
    write_files(
        directory,
        {
            "samples/new.json": '{"input": {"text": "abc"}}',
            "samples/plain.json": '{"input": {"text": "a"}, "output": {"length": true}}',
        },
    )
    failed = run_cli(tmp_path, "skills", "test")
    assert failed.returncode == 1
    assert '-    "length": true\n    +    "length": 1' in failed.stdout
    assert "6 passed, 2 failed" in failed.stdout
    assert "2 recorded" in run_cli(tmp_path, "skills", "test", "text.measure", "--record").stdout
    assert json.loads((directory / "samples/new.json").read_text())["output"] == {"length": 3}
    write_files(directory, {"run.py": "def run(text): oops"})
    assert run_cli(tmp_path, "skills", "test", "text.measure", "--record").stdout.endswith("\n3 failed.\n")
    assert not (tmp_path / ".skillq").exists()
    write_files(directory, {"schema.json": "{"})
    broken = run_cli(tmp_path, "skills", "check", "text.measure")
    assert broken.returncode == 1
    assert "schema.json:1: error: bad JSON" in broken.stdout


def test_pytest_fixture_shares_its_stack_with_the_application_client(tmp_path):
    test_source = """
        import skillq
        def test_it(skillq_client):
            with skillq.Client() as the_apps_own:
                job = the_apps_own.submit("text.cut", {"text": "abc", "length": 1})
            assert [each.job_id for each in skillq_client.jobs()] == [job.id]
            assert skillq_client.job(job.id).result().data == "a"
    """
    write_files(
        tmp_path,
        {
            "test_mine.py": test_source,
            "pytest.ini": "",
            **{f"skills/s/{name}": text for name, text in VALID_FILES.items()},
        },
    )
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=build_clean_environment(SKILLQ_LOCAL=0), check=True
    )


def test_hooks_run_around_functions(cluster):
    functions = """
        import skillq
        seen = []
        @skillq.on_start
        async def start(): seen.append("start")
        @skillq.before_job
        def before(job):
            if job.context: raise skillq.SkillError("NOT_YOU", "")
            seen.append(f"before {job.skill}")
        @skillq.after_job
        def after(job, error):
            seen.append(f"after {type(error).__name__}")
            raise RuntimeError("must not change the result")
        @skillq.skill
        def tell(): return seen[:]
    """
    cluster.write_config(functions=functions)
    cluster.start_worker(slots=1)
    assert cluster.client.run("tell", context={"user": 1}).error.code == "NOT_YOU"
    assert cluster.client.run("tell").data == ["start", "after SkillError", "before tell"]


def test_django_project_runs_functions_and_submits_on_commit_without_setup(cluster):
    def run_python(*arguments):
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=cluster.directory, env=cluster.environment, text=True
        )

    run_python("-m", "django", "startproject", "site_one", ".")
    with (cluster.directory / "site_one/settings.py").open("a") as settings:
        settings.write("DATABASES['default']['CONN_MAX_AGE'] = 0\n")
    functions = """
        import skillq
        from django.contrib.auth.models import User
        from django.db import connection
        User.objects.count()
        @skillq.skill
        def greet(user_id: int) -> list:
            return [connection.connection is None, User.objects.get(id=user_id).username]
    """
    view = """
        import skillq
        from django.contrib.auth.models import User
        from django.db import transaction
        from skillq.django import submit_on_commit
        with transaction.atomic():
            jobs = [submit_on_commit("greet", {"user_id": User.objects.create(username=name).id}) for name in "ab"]
            assert skillq.Client().jobs() == []
        print([job.result().data for job in jobs])
        try:
            with transaction.atomic():
                submit_on_commit("greet", {"user_id": User.objects.create(username="c").id})
                submit_on_commit("greet", {"user_id": "nobody"})
        except skillq.SkillqError as error:
            print(error.code, User.objects.count())
    """
    run_python("manage.py", "migrate")
    cluster.write_config(functions=functions)
    write_files(cluster.directory, {"view.py": view})
    cluster.start_worker(slots=1)
    assert (
        run_python("manage.py", "shell", "-v0", "-c", "import view") == "[[True, 'a'], [True, 'b']]\nINVALID_INPUT 2\n"
    )
    assert len(cluster.client.jobs()) == 2


@pytest.mark.parametrize("kind", ["directory", "function"])
def test_local_mode_does_not_run_a_skill_that_a_misspelt_grant_misses(tmp_path, kind):
    grant = "[grants.refnud]\nconfirm = true"
    if kind == "directory":
        write_skill(tmp_path / "skills", "refund")
        write_files(tmp_path, {"skillq.toml": grant})
    else:
        module = "import skillq\n@skillq.skill\ndef refund(): return 1"
        write_files(tmp_path, {"skillq.toml": f'modules = ["shop"]\n{grant}', "shop.py": module})
    try:
        process = run_cli(tmp_path, "run", "refund")
    finally:
        run_cli(tmp_path, "down")
    assert process.returncode == 1
    assert '[grants."refnud"]' in process.stderr
    assert 'No skill is named "refund"' in process.stderr
