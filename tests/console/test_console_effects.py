"""In the console, one click has one effect, on what the user read, with the input that the user typed."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from skillq.releases import rollout
from tests.console.locators import find_button, find_card
from tests.harness import Cluster, wait_until, write_skill

SECRET = "correct-horse-battery"

TYPED_INPUT = {
    "type": "object",
    "properties": {
        "label": {"type": "string"},
        "amount": {"type": "number"},
        "release": {"type": ["string", "number"]},
        "price": {"anyOf": [{"type": "number"}, {"type": "string"}]},
        "key": {"type": "string", "writeOnly": True},
    },
}
FUNCTIONS = """
import skillq
@skillq.skill
def resize(width: int = 1):
    return width
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, redis_server):
    with Cluster(tmp_path_factory.mktemp("effects"), redis_server) as site:
        site.write_config(functions=FUNCTIONS)
        site.add_skill("pay", confirm=True)
        site.add_skill("charge", at_most_once=True, domain="unserved")
        site.add_skill("typed", schema={"input": TYPED_INPUT})
        site.add_workflow("two-approvals", "steps: [{id: a, approve: First}, {id: b, approve: Second}]")
        site.start_worker("--domain", "default")
        site.start_server()
        yield site
    assert "Traceback" not in site.http_server.log


def point_at(page, locator):
    locator.hover()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def double_click(page, locator, interval_ms):
    position = point_at(page, locator)
    page.mouse.click(*position)
    page.wait_for_timeout(interval_ms)
    page.mouse.click(*position)
    page.wait_for_timeout(200)


def drop_next_reply(page, pattern):
    def forward_and_abort(route):
        route.fetch()
        route.abort()

    page.route(pattern, forward_and_abort, times=1)


def run_form(page):
    with page.expect_request("**/v1/jobs") as request:
        find_button(page, "Run").click()
    return request.value.post_data


def test_back_after_signing_out_shows_the_sign_in_form(site, browser):
    arguments = {"executable_path": shutil.which("chromium"), "ignore_default_args": ["--disable-back-forward-cache"]}
    with browser.browser_type.launch(**arguments) as caching_browser:
        page = caching_browser.new_page(base_url=site.http_url)
        page.goto(f"/#token={site.create_token(rights=['admin'])}")
        expect(find_card(page, "Domains")).to_be_visible()
        page.evaluate("addEventListener('pageshow', (event) => (window.wasRestored = event.persisted))")
        page.goto("/console/icon.svg")
        page.goto("/")
        find_button(page, "Sign out").click()
        # Playwright does not follow a restored page, so this reads it through the DevTools protocol.
        devtools = page.context.new_cdp_session(page)
        page.evaluate("history.go(-2)")

        def get_restored_text():
            expression = "window.wasRestored && document.body.innerText"
            return devtools.send("Runtime.evaluate", {"expression": expression})["result"].get("value")

        assert wait_until(get_restored_text).startswith("skillq\nSign in to the console")


@pytest.mark.parametrize("interval_ms", [120, 300])
def test_a_double_click_approves_one_request(page, sign_in, interval_ms):
    client = sign_in("approve")
    first, second = client.submit("pay"), client.submit("pay")
    page.goto("/#/approvals")
    double_click(page, find_button(page, "Approve").first, interval_ms)
    assert first.result(30).ok
    assert second.status() == "waiting"


def test_a_card_keeps_its_position_and_reason_when_another_user_decides_it(page, sign_in):
    client = sign_in("approve")
    first, second = client.submit("pay"), client.submit("pay")
    page.goto("/#/approvals")
    page.get_by_label("Reason").first.fill("Checked")
    second_box = find_button(page, "Approve").last.bounding_box()
    position = point_at(page, find_button(page, "Approve").first)
    first.reject()
    expect(page.get_by_role("article")).to_have_count(1)
    page.mouse.click(*position)
    assert find_button(page, "Approve").bounding_box() == second_box
    expect(page.get_by_label("Reason").first).to_have_value("Checked")
    find_button(page, "Clear decided requests").click()
    expect(page.locator(".approval")).to_have_count(1)
    assert second.status() == "waiting"


def test_a_stale_card_of_a_workflow_does_not_approve_its_step(site, page, sign_in):
    client = sign_in("approve")
    job = client.submit(site.add_workflow("confirmed", "confirm: true\nsteps: [{id: a, skill: pay}]"))
    page.goto(f"/#/jobs/{job.id}")
    expect(find_button(page, "Approve")).to_be_visible()
    page.route("**/inspection", lambda route: route.abort())
    job.approve()
    (step,) = wait_until(job.approvals)
    find_button(page, "Approve").click()
    expect(page.locator(".toasts")).to_contain_text("a different approval")
    assert client.job(step.job_id).status() == "waiting"


def test_approving_again_after_a_lost_reply_decides_no_later_step(page, sign_in):
    job = sign_in("approve").submit("two-approvals")
    page.goto(f"/#/jobs/{job.id}")
    position = point_at(page, find_button(page, "Approve"))
    drop_next_reply(page, "**/approve")
    page.mouse.click(*position)
    expect(page.get_by_role("article")).to_contain_text("Second")
    page.mouse.click(*position)
    page.wait_for_timeout(200)
    assert [step.step for step in job.approvals()] == ["b"]


def test_run_creates_one_job_for_a_double_click_or_a_lost_reply(page, sign_in):
    client = sign_in()
    page.goto("/#/catalog/charge?tab=try")
    double_click(page, find_button(page, "Run"), 250)
    assert len(wait_until(client.jobs)) == 1
    drop_next_reply(page, "**/v1/jobs")
    find_button(page, "Run").click()
    expect(page.get_by_text("creates no second one")).to_be_visible()
    find_button(page, "Run").click()
    expect(find_card(page, "Result")).to_contain_text("queued")
    assert len(client.jobs()) == 2


def test_run_creates_one_job_for_a_lost_reply_and_a_reload(page, sign_in):
    client = sign_in()
    page.goto("/#/catalog/charge?tab=try")
    drop_next_reply(page, "**/v1/jobs")
    find_button(page, "Run").click()
    expect(page.get_by_text("creates no second one")).to_be_visible()
    page.reload()
    find_button(page, "Run").click()
    expect(find_card(page, "Result")).to_contain_text("queued")
    assert len(client.jobs()) == 1


def test_retry_and_replay_create_one_job(page, sign_in):
    client = sign_in()
    cancelled = client.submit("charge")
    page.goto(f"/#/jobs/{cancelled.id}")
    position = point_at(page, find_button(page, "Cancel"))
    cancelled.cancel()
    expect(find_button(page, "Retry")).to_be_visible()
    page.mouse.click(*position)
    expect(page.locator(".toasts")).to_contain_text("moved under the pointer")
    assert len(client.jobs()) == 1
    double_click(page, find_button(page, "Retry"), 250)
    wait_until(lambda: cancelled.info().retried_as)
    assert len(client.jobs()) == 2

    page.goto(f"/#/jobs/{client.run('typed').job_id}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("typed")
    find_button(page, "Replay").click()
    drop_next_reply(page, "**/replay")
    find_button(page.get_by_role("dialog"), "Replay").click()
    expect(page.get_by_role("dialog")).to_contain_text("does not answer")
    find_button(page.get_by_role("dialog"), "Replay").click()
    expect(find_card(page, "Details")).to_contain_text("Replay of")
    assert len(client.jobs(skill="typed")) == 2


def test_apply_and_take_back_change_only_what_was_shown(page, sign_in):
    client, dialog = sign_in("publish"), page.get_by_role("dialog")
    wait_until(lambda: client.run("resize").ok)
    list(client.map("resize", [{"width": 2}] * 100))
    page.goto("/#/catalog/resize?tab=learning")
    find_button(page, "Apply").click()
    expect(dialog).to_contain_text('{"width":2}')
    list(client.map("resize", [{"width": 3}] * 100))
    find_button(dialog, "Apply").click()
    expect(dialog).to_contain_text("has changed")
    assert client.run("resize").data == 1
    find_button(dialog, "Close").click()
    expect(find_card(page, "Suggestions")).to_contain_text('{"width":3}')
    find_button(page, "Apply").click()
    find_button(dialog, "Apply").click()
    find_button(page, "Take back").click()
    assert client.run("resize").data == 3

    client.run_operation(client.service.analytics.tune_skill("resize", reset=True))
    page.wait_for_timeout(1000)  # The time of a change has whole seconds.
    list(client.map("resize", [{"width": 4}] * 100))
    client.run_operation(client.service.analytics.tune_skill("resize"))
    find_button(dialog, "Take back").click()
    expect(dialog).to_contain_text("newer change")
    assert client.run("resize").data == 4


def test_rollback_and_promote_name_the_pins(site, page, sign_in, tmp_path):
    client = sign_in("publish")
    for version in ("1.1.0", "1.2.0"):
        client.publish(write_skill(tmp_path, "pinned", version=version))
    site.client.run_operation(rollout.pin_version("shop", "pinned@1.2"))
    site.add_workflow("pinning", "steps: [{id: a, skill: pinned@1.2.0}]")
    site.client.schedule("nightly", "pinned@1.2.0", cron="@yearly")
    page.goto("/#/catalog/pinned?tab=versions")
    find_button(page, "Roll back").click()
    expect(page.get_by_role("dialog")).to_contain_text("another project")
    find_button(page.get_by_role("dialog"), "Roll back").click()
    expect(page.locator(".toasts")).to_contain_text("The pin pinned@1.2 keeps another project on 1.2.0.")
    assert not re.search("shop|nightly", page.content())

    client.publish(write_skill(tmp_path, "pinned", version="1.3.0"), canary=10)
    for command in ("promote", "rollback"):
        output = site.run_cli("skills", command, "pinned").stderr
        for holder in ("project shop", "workflow pinning", "schedule nightly"):
            assert f"keeps {holder} on 1.2.0" in output


def test_typed_input_is_sent_unchanged_from_both_views(page, sign_in):
    sign_in()
    page.goto("/#/catalog/typed?tab=try")
    expected = {"label": "a\nb", "amount": 12345678901234567891, "release": "1.10", "price": "12345678901234567.89"}
    expected["key"] = f"{SECRET}\nsecond line"
    for name, value in expected.items():
        page.get_by_label(name, exact=True).fill(str(value))
    assert json.loads(run_form(page))["input"] == expected
    find_button(page, "Edit as JSON").click()
    assert SECRET not in page.get_by_role("textbox", name="Input").input_value()
    assert json.loads(run_form(page))["input"] == expected
    find_button(page, "Use the form").click()
    assert json.loads(run_form(page))["input"] == expected


def test_input_that_would_change_is_pointed_at(page, sign_in):
    client = sign_in()
    page.goto("/#/catalog/typed?tab=try")
    amount, editor = page.get_by_label("amount"), page.get_by_role("textbox", name="Input")
    for text in ("12,5", "1e999", "1e-999", "12345678901234567.89"):
        amount.fill(text)
        for name in ("Edit as JSON", "Run"):
            find_button(page, name).click()
            expect(amount).to_have_accessible_description(re.compile("expected a number|would become"))
    amount.fill("")
    find_button(page, "Edit as JSON").click()
    for text in ('{"label": 1.10}', '{"label": ""}', '{"label": null}', '{"release": 1.10}', '{"key": "", "key": "b"}'):
        editor.fill(text)
        find_button(page, "Use the form").click()
        expect(editor).to_have_accessible_description(re.compile("cannot hold|twice"))
    assert client.jobs() == []
