"""No small typing error in a guard gives a loaded skill that lacks the guard."""

import json
import random
import string

import msgspec
import pytest

from skillq import SkillqError
from skillq.config import Config
from skillq.loaders.declaration import FieldError, build_declaration
from skillq.loaders.skill_collection import load_collection
from skillq.schema.introspection import SchemaIndex
from tests.harness import write_files, write_skill

KINDS = {"typed": {"run.py": "def run(): ..."}, "script": {"scripts/pay.sh": "echo paid"}}
GUARDS = [
    ("confirm", "true", lambda manifest: manifest.confirm),
    ("at_most_once", "true", lambda manifest: manifest.at_most_once),
    ("concurrency", "2", lambda manifest: manifest.concurrency),
    ("rate", "10/s", lambda manifest: manifest.rate),
    ("calls", "[data.clean]", lambda manifest: manifest.calls),
    ("calls", "data.clean", lambda manifest: manifest.calls),
    ("limits", "{timeout_s: 5}", lambda manifest: manifest.limits.timeout_s),
]
PRECEDING_LINES = [
    "description: Pays a bill",
    "description: Use when: a bill is due",
    "description: |\n  Pays a bill",
    "description: >-\n  Pays a bill",
    "metadata:\n  author: me",
    "tags:\n  - money",
    "examples:\n  - query: pay it",
    "license: MIT",
    "description: Pays a bill\n---",
]
SEPARATORS = [":", "\uff1a", "\uff1a ", " : ", " :", " ", "=", " = ", "; ", ":: ", ":\t", ":\u00a0", " - ", ". ", ""]
INDENTS = [" ", "  ", "    ", "\t", "\u3000", "\u00a0", "\u200b"]


def list_misspellings(word, generator):
    """Return `word` with each single deletion and transposition, some other edits, and in other conventions."""
    parts = word.split("_")
    spellings = [word.upper(), word.title(), "-".join(parts), " ".join(parts), "".join(parts)]
    spellings.append(parts[0] + "".join(map(str.title, parts[1:])))
    for index in range(len(word)):
        letter = generator.choice(string.ascii_lowercase)
        spellings.append(word[:index] + word[index + 1 :])
        spellings.append(word[:index] + word[index : index + 2][::-1] + word[index + 2 :])
        spellings.append(word[:index] + letter + word[index + generator.randrange(2) :])
    return spellings


def mistype_entry(key, value, generator):
    lines = [f"{spelling}: {value}" for spelling in list_misspellings(key, generator)]
    lines += [f"{key}{separator}{value}" for separator in SEPARATORS if separator or value != "data.clean"]
    lines += [f"{indent}{line}" for indent in INDENTS for line in (f"{key}: {value}", f"{key}:{value}")]
    lines += [f"  {spelling}: {value}" for spelling in generator.sample(list_misspellings(key, generator), 4)]
    return [*lines, f"{key}:", f"{key}:\n{value}", f"  {key}:\n    {value}", f'  "{key}": {value}']


def load_skill(directory, files):
    """Return the manifest, or None if the skill was refused."""
    collection = load_collection([write_files(directory, files)])
    assert len(collection.skills) + len(collection.errors) == 1
    return collection.skills[0].manifest if collection.skills else None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("key", "value", "get_guard"), GUARDS, ids=[guard[0] for guard in GUARDS])
def test_mistyped_front_matter_guard_is_kept_or_refused(tmp_path, kind, key, value, get_guard):
    generator, unguarded = random.Random(key), []
    for line in mistype_entry(key, value, generator):
        for preceding in generator.sample(PRECEDING_LINES, 4):
            text = f"---\nname: pay\n{preceding}\n{line}\n---\nPay it.\n"
            manifest = load_skill(tmp_path, {"SKILL.md": text.encode()} | KINDS[kind])
            if manifest and not get_guard(manifest):
                unguarded.append(text)
    assert not unguarded, "\n".join(unguarded)


@pytest.mark.parametrize("kind", KINDS)
def test_mistyped_limit_is_kept_or_refused(tmp_path, kind):
    unguarded = []
    for line in mistype_entry("memory_mb", "64", random.Random(1)):
        for limits in (f"limits:\n  {line}", f"limits:\n  cpu_s: 1\n{line}", f"limits: {{{line}}}"):
            text = f"---\nname: pay\n{limits}\n---\n"
            manifest = load_skill(tmp_path, {"SKILL.md": text.encode()} | KINDS[kind])
            if manifest and manifest.limits.memory_mb != 64:
                unguarded.append(text)
    assert not unguarded, "\n".join(unguarded)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("---\nname: a\ndescription: Pays\nconfirm:true\n---\n", 4),
        ("---\nname: a\ndescription: Pays\n  at_most_once: true\n---\n", 4),
        ("---\nname: a\ndescription: Pays confirm: true\n---\n", 3),
        ("---\nname: a\ndescription: Pays confirm:true\n---\n", 3),
        ("---\nname: a\ndescription: 付款\uff0cconfirm\uff1atrue\n---\n", 3),
        ("---\nname: a\ndescription: Pays\n  at_most_once\n---\n", 4),
        ("---\nname: a\napprove: true\n---\n", 3),
        ("---\nname: a\nrequires_approval: yes\n---\n", 3),
        ("---\nname: a\ndescription: Pays\nretries:3\n---\n", 4),
        ("---\nname: a\ndescription: |\n  Pays\n  domain: money\n---\n", 5),
        ('---\nname: a\ndescription: "Pays\nconfirm: true\nicon: x"\n---\n', 4),
        ("---\nname: a\nmetadata: {skillq: {confirm: true}}\n---\n", 3),
        ("---\nname: a\nrate_limit: 10/min\n---\n", 3),
        ("---\nname: a\ncnofrim: true\n---\n", 3),
        ("---\nname: a\n---\n\nconfirm: true\n", 5),
        ("---\nname: a\n---\nicon: x\n\n# Needs approval\nconfirm: true\n---\n", 7),
        ("---\n---\nname: a\nconfirm: true\n---\n", 4),
        ("--\nname: a\nconfirm: true\n---\n", 3),
        ("# Title\n\n---\nname: a\nconfirm: true\n---\n", 5),
        ("```yaml\nname: a\nconfirm: true\n```\n", 3),
    ],
)
def test_stray_field_is_refused_with_its_line(tmp_path, text, line):
    (diagnostic,) = load_collection([write_files(tmp_path, {"SKILL.md": text} | KINDS["script"])]).errors
    assert diagnostic.line == line


@pytest.mark.parametrize(
    "lines",
    [
        "description: |\n  Pays.\n  Limits: at most five bills.\n  Examples:\n  - confirm the order\n  calls home",
        "description: Use when: a bill is due, to\nconfirm it at the exchange\n  rate",
        "date: 2030-01-01\nclass: tool\nconfig:\n  key: value",
        "metadata:\n  version: 1.0\n  domain: money\n  date: 5/6/2030",
        "# confirm: true",
        "description: 'Deletes a file if the caller passes confirm:true'",
        "requires_approval: false",
        "tags:\n  - calls\n  - rate limits\nnot_for:\n  - 'rate: 5 stars'",
        "examples:\n  - query: pay\n    input:\n      confirm: true\n      rate: 5",
        "description: x\n---\n# Usage\n\nSet it:\n\n```yaml\nconfirm: true\n```",
    ],
)
def test_text_that_only_mentions_a_guard_loads(tmp_path, lines):
    manifest = load_skill(tmp_path, {"SKILL.md": f"---\nname: pay\n{lines}\n---\n"} | KINDS["script"])
    assert manifest.name == "pay"
    assert not manifest.confirm


def test_mistyped_write_only_is_kept_or_refused(tmp_path):
    generator = random.Random(2)
    secret = {"type": "string", "writeOnly": True}
    schemas = [{"properties": {"key": {name: True}}} for name in list_misspellings("write_only", generator)]
    schemas += [{name: {"key": secret}} for name in list_misspellings("properties", generator)]
    schemas += [{"properties": {"key": {"writeOnly": value}}} for value in ("true", "yes", 1, None)]
    schemas += [{"properties": {"key": {"type": "string"}, "writeOnly": True}}]
    texts = [json.dumps({"input": schema}) for schema in schemas]
    texts += [json.dumps({name: {"properties": {"key": secret}}}) for name in list_misspellings("input", generator)]
    texts += ['{"properties": {"key": {"writeOnly": true}, "key": {"type": "string"}}}']
    files = {"SKILL.md": "---\nname: pay\n---\n"} | KINDS["typed"]
    for text in texts:
        manifest = load_skill(tmp_path, files | {"schema.json": text})
        assert manifest is None or SchemaIndex(manifest.input).root.get_field("key").write_only, text
    assert load_skill(tmp_path / "misnamed", files | {"Schema.json": json.dumps(secret)}) is None


def test_fields_and_data_may_be_named_like_a_guard(tmp_path):
    schema = {"properties": {"write_only": {"type": "boolean"}, "mode": {"default": {"writeonly": True}}}}
    files = {"SKILL.md": "---\nname: pay\n---\n", "schema.json": json.dumps(schema)} | KINDS["typed"]
    assert load_skill(tmp_path, files).input == schema
    text = "workflow: w\ninput: {properties: {confirm: {type: boolean}}}\nsteps:\n- id: a\n  skill: b\n  params:\n"
    manifest = load_skill(
        tmp_path / "flow", {"w.yaml": f"{text}    confirm: true\n    code: |\n      confirm = True\n"}
    )
    assert manifest.flow.steps[0].params["confirm"] is True


def test_mistyped_workflow_guard_is_kept_or_refused(tmp_path):
    generator, unguarded = random.Random(3), []
    steps = "steps:\n- id: a\n  skill: b\n"
    sections = ["description: Pays", "description: |\n  Pays", "input:\n  type: object", "output:\n  a: 1"]
    cases = [
        (f"workflow: w\n{section}\n{line}\n{steps}", lambda manifest: manifest.confirm)
        for line in mistype_entry("confirm", "true", generator)
        for section in sections
    ]
    cases += [
        (
            f"workflow: w\n{steps}- id: c\n  description: |\n    Asks\n  {line}\n{action}",
            lambda manifest: manifest.flow.steps[1].kind == "approve",
        )
        for line in [*mistype_entry("approve", "Pay it?", generator), "approve: ''"]
        for action in ("", "  skill: d\n")
    ]
    cases += [
        (
            f"workflow: w\n{steps}input:\n  properties:\n    key:\n      description: >\n        A key\n      {line}\n",
            lambda manifest: manifest.has_write_only_fields,
        )
        for line in mistype_entry("writeOnly", "true", generator)
    ]
    cases.append((f"workflow: w\ndescription: Pays confirm:true\n{steps}", lambda manifest: manifest.confirm))
    for text, get_guard in cases:
        manifest = load_skill(tmp_path, {"w.yaml": text.encode()})
        if manifest and not get_guard(manifest):
            unguarded.append(text)
    assert not unguarded, "\n".join(unguarded)


def test_mistyped_function_option_is_refused():
    options = [{"metadata": {"confirm": True}}, {"confirm": None}, {"confirm": "ture"}]
    for key, value in {"confirm": True, "at_most_once": True, "concurrency": 2, "rate": "1/s", "calls": ["a"]}.items():
        options += [{name: value} for name in list_misspellings(key, random.Random(4)) if name != key]
    for option in options:
        with pytest.raises(FieldError):
            build_declaration({"name": "pay"} | option)


@pytest.mark.parametrize("setting", ["confirm = true", "limits = { timeout_s = 5 }"])
def test_mistyped_grant_is_kept_or_refused(tmp_path, setting):
    generator = random.Random(5)
    write_skill(tmp_path / "skills", "send_payment", aliases=["pay"])
    key, _, value = setting.partition(" = ")
    patterns = [
        *list_misspellings("send_payment", generator),
        "Send-*",
        "sned_*",
        "pay",
        "send_payment@1",
        "send_payment, b",
    ]
    texts = [f'[grants."{pattern}"]\n{setting}' for pattern in patterns]
    texts += [f"[{table}.send_payment]\n{setting}" for table in list_misspellings("grants", generator)]
    texts += [f"[grants.send_payment]\n{name} = {value}" for name in list_misspellings(key, generator)]
    for text in texts:
        try:
            config = Config.load(write_files(tmp_path, {"skillq.toml": text}))
        except SkillqError:
            continue
        grant = msgspec.to_builtins(config.get_grant("send_payment"))
        assert config.load_skills(tmp_path).skills == [] or grant[key], text


def test_publish_refuses_a_skill_that_a_misspelt_grant_misses(cluster):
    write_skill(cluster.directory / "skills", "refund")
    cluster.write_config("[grants.refnud]\nconfirm = true")
    process = cluster.run_cli("publish")
    assert process.returncode == 1
    assert '[grants."refnud"]' in process.stderr
    cluster.write_config("[grants.refnud]\nconfirm = true\n[grants.refund]")
    assert cluster.run_cli("publish").returncode == 0


def test_publish_accepts_an_empty_skills_directory_beside_functions(cluster):
    (cluster.directory / "skills").mkdir(exist_ok=True)
    assert cluster.run_cli("publish").returncode == 0
    assert cluster.client.skill("add").kind == "function"
    cluster.write_config()
    assert "There is no SKILL.md" in cluster.run_cli("publish").stderr


@pytest.mark.parametrize("pattern", ["pay", "pays.*", "pay.send.*", "pay.snd"])
def test_confirm_grant_that_narrowly_misses_rejects_the_skill(tmp_path, pattern):
    write_skill(tmp_path / "skills", "pay.send")
    config = Config.load(write_files(tmp_path, {"skillq.toml": f'[grants."{pattern}"]\nconfirm = true'}))
    collection = config.load_skills(tmp_path)
    assert collection.skills == []
    assert f'[grants."{pattern}"]' in collection.errors[0].message


def test_skills_check_reports_a_misspelt_grant(cluster):
    write_skill(cluster.directory / "skills", "refund")
    cluster.write_config("[grants.refnud]\nconfirm = true")
    process = cluster.run_cli("skills", "check")
    assert process.returncode == 1
    assert '[grants."refnud"]' in process.stdout
