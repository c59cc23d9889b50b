"""A workflow without an `input` schema inherits, as a step, what its own steps read of the input."""

import pytest

from tests.harness import write_files, write_skill

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture(scope="module")
def skills(shared_cluster):
    shared_cluster.add_skill("implicit.give", "def run(): return {'n': 4, 'url': 'upstream', 'unused': 1}")
    shared_cluster.add_skill(
        "implicit.double", "def run(n): return {'n': 2 * n}", schema={"input": NUMBER, "output": NUMBER}
    )
    shared_cluster.add_skill("implicit.nothing", "def run(): return None")
    shared_cluster.add_skill("implicit.online", "def run(url='own'): return url", network=["example.com"])
    shared_cluster.add_workflow("implicit.inner", "steps: [{id: a, skill: implicit.double}]")


def run_as_step(client, publish_workflow, steps):
    inner = publish_workflow(f"steps: {steps}")
    return client.run(
        publish_workflow(f"steps: [{{id: a, skill: implicit.give}}, {{id: b, skill: {inner}}}]"), timeout=60
    )


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("[{id: a, skill: implicit.double}]", {"n": 8}),
        ("[{id: a, skill: implicit.inner}]", {"n": 8}),
        ("[{id: a, parallel: [{id: b, steps: [{id: c, skill: implicit.double}]}]}]", {"b": {"n": 8}}),
        ("[{id: a, skill: implicit.give, if: 'false'}, {id: b, skill: implicit.double}]", {"n": 8}),
        ("[{id: a, skill: implicit.nothing}, {id: b, skill: implicit.double}]", {"n": 8}),
        ("[{id: a, skill: implicit.double, params: {n: '${{ input.unused + 1 }}'}}]", {"n": 4}),
        (
            "[{id: a, skill: implicit.double}, {id: b, skill: implicit.online, params: {url: '${{ string(steps.a.data.n) }}'}}]",
            "8",
        ),
        ("[{id: a, skill: implicit.online}]", "own"),
        ("""[{id: a, skill: implicit.online, params: {url: "${{ has(input.url) ? input.url : 'none' }}"}}]""", "none"),
    ],
)
def test_nested_workflow_inherits_what_its_steps_read(skills, client, publish_workflow, steps, expected):
    result = run_as_step(client, publish_workflow, steps)
    assert (result.error, result.data) == (None, expected)


@pytest.mark.parametrize(
    ("inner_step", "field"),
    [("skill: implicit.double", "n"), ("skill: implicit.online, params: {url: '${{ input.url }}'}", "url")],
)
def test_publish_refuses_a_nested_workflow_whose_input_nothing_supplies(skills, client, tmp_path, inner_step, field):
    write_skill(tmp_path, f"implicit.{field}.source", schema={"output": {"properties": {"url": {}}}})
    steps = f"[{{id: a, skill: implicit.{field}.source}}, {{id: b, skill: implicit.{field}.inner}}]"
    files = {
        "inner.yaml": f"workflow: implicit.{field}.inner\nsteps: [{{id: a, {inner_step}}}]",
        "outer.yaml": f"workflow: implicit.{field}.outer\nsteps: {steps}",
    }
    (diagnostic,) = client.publish(write_files(tmp_path, files), dry_run=True).refused
    assert f'requires "{field}", which nothing supplies' in diagnostic.message


@pytest.mark.parametrize(("params", "warning_count"), [("{}", 1), ("{n: 1}", 0)])
def test_publish_warns_if_a_step_gives_no_params_to_a_workflow_that_reads_its_whole_input(
    client, tmp_path, params, warning_count
):
    files = {
        "inner.yaml": "workflow: whole.inner\nsteps: [{id: a, skill: echo, params: {value: '${{ input }}'}}]",
        "outer.yaml": f"workflow: whole.outer\nsteps: [{{id: a, skill: whole.inner, params: {params}}}]",
    }
    report = client.publish(write_files(tmp_path, files), dry_run=True)
    assert report.refused == []
    assert sum("reads its whole `input`" in warning.message for warning in report.warnings) == warning_count
