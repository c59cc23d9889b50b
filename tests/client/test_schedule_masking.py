"""A schedule is shown without the values that its jobs would mask, and without internal markers."""

from datetime import date

import pytest

SECRET = "Hunter2pass"
PASSWORD_SCHEMA = {"properties": {"password": {"type": "string", "writeOnly": True}, "user": {"type": "string"}}}


@pytest.fixture
def show_schedule(shared_cluster, client_per_transport):
    """Sets a schedule, and returns it as `schedule` and as `schedules` show it."""
    shared_cluster.add_skill("log-in", schema=PASSWORD_SCHEMA)

    def set_and_list_schedule(skill, job_input, context):
        created = client_per_transport.schedule("masked", skill, job_input, cron="@yearly", context=context)
        (listed,) = [schedule for schedule in client_per_transport.schedules() if schedule.key == created.key]
        assert listed == created
        return listed

    yield set_and_list_schedule
    client_per_transport.unschedule("masked")


def test_a_write_only_value_is_masked_in_the_context_too(show_schedule):
    schedule = show_schedule("log-in", {"user": "ann", "password": SECRET}, {"copy": SECRET, "region": "eu"})
    assert schedule.input == {"user": "ann", "password": "***"}
    assert schedule.context == {"copy": "***", "region": "eu"}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("step_fields", "job_input", "context"),
    [
        ("params: {password: '${{ input.text }}'}", {"text": SECRET}, None),
        ("params: {password: '${{ input.login.text }}'}", {"login": {"text": SECRET}}, None),
        ("for_each: '${{ input.all }}', params: {password: '${{ item.text }}'}", {"all": [{"text": SECRET}]}, None),
        ("params: {password: '${{ context.text }}'}", {}, {"text": SECRET}),
    ],
)
def test_a_value_that_a_workflow_passes_to_a_write_only_field_is_masked(
    show_schedule, publish_workflow, step_fields, job_input, context, is_nested
):
    name = publish_workflow(f"steps: [{{id: a, skill: log-in, {step_fields}}}]")
    if is_nested:
        name = publish_workflow(f"steps: [{{id: a, skill: {name}}}]")
    assert SECRET not in str(show_schedule(name, job_input, context))


def test_a_workflow_without_write_only_fields_shows_its_values(show_schedule, publish_workflow):
    name = publish_workflow("steps: [{id: a, skill: echo, params: {value: '${{ input.text }}'}}]")
    schedule = show_schedule(name, {"text": "plain"}, {"region": "eu"})
    assert schedule.input == {"text": "plain"}
    assert schedule.context == {"region": "eu"}


def test_a_schedule_is_shown_without_type_markers(show_schedule):
    schedule = show_schedule("echo", {"value": {"day": date(2020, 1, 2), "pair": (1, 2)}}, None)
    assert schedule.input == {"value": {"day": "2020-01-02", "pair": [1, 2]}}
