"""The console in headless Chromium, against real Redis, a worker and `skillq serve`."""

import re

import httpx2
import pytest
from playwright.sync_api import expect

import skillq
from skillq.auth import tokens
from skillq.monitoring import overview
from tests.console.locators import find_button, find_card, read_download
from tests.harness import Cluster, wait_until, write_skill

MARKUP = '<img src=x onerror="document.title=1"><b id="planted">bold</b>'
SECRET = "correct-horse-battery"
LINES = """
import pathlib, skillq
def run(file, copies=1, case="keep", key="", tags=(), layout=None):
    text = pathlib.Path(file).read_text()
    pathlib.Path("out.txt").write_text((text.upper() if case == "upper" else text) * copies)
    print("used", key)
    return {"lines": text.count("\\n") * copies, "tags": tags, "layout": layout, "key": key}
"""
LINES_INPUT = {
    "type": "object",
    "properties": {
        "file": {"type": "string"},
        "copies": {"type": "integer", "minimum": 1, "default": 1},
        "case": {"enum": ["keep", "upper"], "default": "keep"},
        "key": {"type": "string", "writeOnly": True},
        "tags": {"type": "array", "items": {"type": "integer"}},
        "layout": {"$ref": "#/$defs/layout"},
    },
    "required": ["file"],
    "$defs": {"layout": {"type": "object", "properties": {"wrap": {"type": "boolean"}}}},
}
FLOW = """
steps:
  - id: both
    parallel:
      - {id: each, for_each: [1, 2, 3], skill: echo, params: {n: "${{ item }}"}}
      - {id: single, skill: echo}
  - {id: enough, if: "size(steps.each.data) > 2", then: review, else: never}
  - {id: review, approve: "Go on?"}
  - {id: last, skill: echo, on_failure: {fallback_to: both, max_retries: 1}, next: end}
  - {id: never, skill: echo}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, redis_server):
    with Cluster(tmp_path_factory.mktemp("console"), redis_server) as site:
        site.write_config()
        site.add_skill("echo")
        site.add_skill("file.lines", LINES, LINES_INPUT, description="Count the lines of a document.")
        site.add_skill("refund", confirm=True)
        site.add_skill("stranded", domain="nowhere")
        site.add_workflow("flow", FLOW)
        site.start_worker("--domain", "default")
        site.start_server()
        yield site
    assert "Traceback" not in site.http_server.log


def test_the_shell_is_open_under_a_strict_policy_and_the_data_is_not(site):
    with httpx2.Client(base_url=site.http_url, trust_env=False) as http:
        policy = http.get("/").raise_for_status().headers["content-security-policy"]
        assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
        assert http.get("/console/app.js").headers["content-type"].startswith("text/javascript")
        paths = ["/console/missing.js", "/v1/me", "/v1/overview", "/v1/catalog", "/v1/approvals"]
        assert {http.get(path).status_code for path in paths} == {401}


def test_signing_in_and_out_and_a_revoked_token(site, page):
    token, field = site.create_token("shop"), page.get_by_label("Token")
    page.goto("/#/jobs")
    field.fill("skq_wrong")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    field.fill(token)
    field.press("Enter")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    find_button(page, "Sign out").click()
    expect(field).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0

    page.goto(f"/#token={token}")
    expect(find_card(page, "Domains")).to_be_visible()
    assert token not in page.url
    expect(find_card(page, "Workers")).to_have_count(0)
    page.reload()
    expect(find_card(page, "Domains")).to_be_visible()
    site.client.run_operation(tokens.revoke_token(token))
    page.get_by_role("link", name="Catalog").click()
    expect(page.get_by_role("alert")).to_contain_text("revoked")


def test_the_overview_calls_out_a_domain_without_a_worker(site, page, sign_in):
    job = site.client.submit("stranded")
    sign_in("admin")
    expect(page.locator(".callout")).to_contain_text("skillq worker --domain nowhere")
    expect(page.get_by_role("row", name="default")).to_contain_text("1 live")
    expect(find_card(page, "Workers").get_by_role("link")).to_have_attribute("href", re.compile("^http://.*/worker/"))
    job.cancel()
    expect(page.locator(".callout")).to_have_count(0)
    flow = site.client.submit(site.add_workflow("stalls", "steps: [{id: a, skill: stranded}]"))
    page.goto(f"/#/jobs/{flow.id}")
    expect(page.locator(".callout")).to_contain_text("skillq worker --domain nowhere")
    flow.cancel()


def test_a_skill_is_found_and_tried_with_a_file(page, sign_in):
    sign_in()
    page.get_by_role("link", name="Catalog").click()
    page.get_by_label("Search skills").fill("lines in my document")
    expect(page.locator(".skills a")).to_have_count(1)
    page.locator(".skills a").click()
    page.get_by_role("link", name="Try it").click()
    page.get_by_label("tags").fill("[1")
    find_button(page, "Run").click()
    expect(page.get_by_label("tags")).to_have_accessible_description("expected JSON.")
    page.get_by_label("tags").fill("[12345678901234567891]")
    page.get_by_label("copies").fill("0")
    find_button(page, "Run").click()
    expect(page.get_by_label("file", exact=True)).to_have_accessible_description("is required.")
    expect(page.get_by_label("copies")).to_have_accessible_description(re.compile("at least 1"))

    page.get_by_label("file", exact=True).fill("a b.txt")
    page.get_by_label("copies").fill("2")
    page.get_by_label("case").select_option(label="upper")
    page.locator("[type=password]").fill(SECRET)
    find_button(page, "Edit as JSON").click()
    typed = page.get_by_role("textbox", name="Input").input_value()
    page.get_by_role("textbox", name="Input").fill(typed.replace("{", '{"warp": false,', 1))
    find_button(page, "Use the form").click()
    expect(page.get_by_role("textbox", name="Input")).to_have_accessible_description(
        re.compile('"warp", for which the form has no')
    )
    page.get_by_role("textbox", name="Input").fill(typed.replace("{", '{"layout": {"wrap": false},', 1))
    find_button(page, "Use the form").click()
    page.get_by_label("Add files").set_input_files({"name": "a b.txt", "mimeType": "text/plain", "buffer": b"x\ny\n"})
    find_button(page, "Run").click()
    expect(find_card(page, "Result")).to_contain_text(
        re.compile('"lines": 4.*12345678901234567891.*"wrap": false', re.S)
    )
    assert read_download(page, "out.txt") == "X\nY\nX\nY\n" and SECRET not in page.locator("main").inner_text()
    find_card(page, "Result").get_by_role("link").click()
    assert read_download(page, re.compile("^a b.txt")) == "x\ny\n"
    expect(find_card(page, "Logs")).to_contain_text("used")
    assert SECRET not in page.content()


def test_filters_are_in_the_address_and_a_short_page_is_followed(page, sign_in):
    client, rows = sign_in(), page.locator("tbody tr")
    failed = client.run("file.lines", {"file": "missing"})
    assert all(result.ok for result in client.map("echo", [{}] * 52))
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(rows).to_have_count(3)
    page.get_by_label("Error code").fill("SKILL_ERROR")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    expect(page.get_by_label("Error code")).to_be_focused()
    assert page.url.endswith("#/jobs?code=SKILL_ERROR")
    page.go_back()
    expect(rows).to_have_count(3)
    expect(page.get_by_label("Error code")).to_have_value("")

    # As the server answers when its time has run out before any job matched.
    held = []
    page.route(re.compile(r"v1/jobs\?(?!.*cursor)"), lambda r: r.fulfill(json={"jobs": [], "cursor": str(2**52)}))
    page.route(re.compile(r"v1/jobs\?.*skill=.*cursor"), lambda route: held.append(route))
    page.goto("/#/jobs?skill=file.lines")
    expect(page.get_by_text("the search goes on")).to_be_visible()
    wait_until(lambda: page.title() and held)[0].continue_()
    expect(rows).to_contain_text([failed.job_id[:8]])


def test_a_job_is_cancelled_and_retried(page, sign_in):
    job = sign_in().submit("stranded")
    page.goto(f"/#/jobs/{job.id}")
    expect(page.get_by_text("skillq worker --domain nowhere")).to_be_visible()
    find_button(page, "Cancel").click()
    page.get_by_label("Reason").fill("Not today")
    find_button(page, "Cancel the job").click()
    expect(find_card(page, "Result")).to_contain_text("cancelled: Not today")
    find_button(page, "Retry").click()
    expect(find_card(page, "Details")).to_contain_text(f"Retry of{job.id[:8]}")
    assert page.url.endswith(job.info().retried_as)


def test_a_canary_is_compared_replayed_and_rolled_back(site, page, sign_in, tmp_path):
    client, schema = sign_in("publish"), {"output": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    old = schema | {"input": {"type": "object", "properties": {"unit": {"type": "string"}}}}
    client.publish(write_skill(tmp_path, "tally", "def run(): return {'n': 1}", old, version="1"))
    first = client.run("tally")
    new = schema | {"input": {"type": "object", "properties": {"units": {"type": "string"}}}}
    client.publish(write_skill(tmp_path, "tally", "def run(): return {'n': 'one'}", new, version="2"), canary=10)
    page.goto(f"/#/jobs/{first.job_id}")
    find_button(page, "Feedback").click()
    page.get_by_label("The request in words").fill("count these")
    find_button(page, "Send").click()
    find_button(page, "Replay").click()
    page.get_by_label("Version").select_option("2")
    find_button(page.get_by_role("dialog"), "Replay").click()
    expect(find_card(page, "Difference").get_by_role("row", name="status")).to_contain_text('"success""error"')
    expect(find_card(page, "Result").locator(".differs")).to_have_text(["$.nstring", "$.ninteger?"])

    page.goto("/#/catalog/tally?tab=learning")
    expect(find_card(page, "Suggestions")).to_contain_text("Not forcount these")
    page.get_by_role("link", name="Versions").click()
    expect(find_card(page, "History")).to_contain_text("breaking input.unit")
    find_button(find_card(page, "Canary"), "Roll back").click()
    find_button(page.get_by_role("dialog"), "Roll back").click()
    expect(find_card(page, "Versions")).to_contain_text("2 rolled back")
    assert client.history("tally").canary is None

    page.get_by_role("link", name="Try it").click()
    expect(page.get_by_label("unit", exact=True)).to_be_visible()
    client.publish(write_skill(tmp_path, "tally", "def run(): return {'n': 3}", new, version="3"), canary=10)
    page.get_by_role("link", name="Versions").click()
    find_button(find_card(page, "Canary"), "Promote").click(timeout=15_000)
    find_button(page.get_by_role("dialog"), "Promote").click()
    expect(find_card(page, "Versions")).to_contain_text("3 latest")
    page.get_by_role("link", name="Try it").click()
    expect(page.get_by_label("units", exact=True)).to_be_visible()


def test_a_workflow_is_followed_as_a_graph_and_played_as_a_trace(page, sign_in):
    job, steps = sign_in().submit("flow"), find_card(page, "Steps")
    page.goto(f"/#/jobs/{job.id}")
    expect(steps.get_by_label("review: waiting")).to_be_visible()
    expect(steps.get_by_label("each: success")).to_contain_text("3/3")
    expect(steps).to_contain_text("on failure")
    expect(page.get_by_text("takes a token that was created with --approve")).to_be_visible()
    expect(find_button(page, "Approve")).to_have_count(0)
    job.cancel()
    expect(steps.get_by_label("review: cancelled")).to_be_visible()

    job = sign_in("approve").submit("flow")
    page.goto(f"/#/jobs/{job.id}")
    find_button(page, "Approve").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("flowsuccess")
    expect(steps.get_by_label("never: not begun")).to_be_visible()
    expect(page.locator(".children li")).to_have_count(6)
    steps.get_by_label("last: success").click()
    expect(find_card(page, "Details")).to_contain_text("Steplast")

    page.get_by_role("link", name="Trace").click()
    frames, place = job.trace().frames, page.locator(".frame-position")
    expect(place).to_have_text(f"Frame 1 of {len(frames)}")
    find_button(page, "Next frame").click()
    page.keyboard.press("ArrowRight")
    expect(place).to_have_text(f"Frame 3 of {len(frames)}")
    page.get_by_role("button", name="asked").click()
    expect(page.locator(".lead")).to_have_text("Go on?")
    page.keyboard.press("End")
    page.keyboard.press("ArrowLeft")
    find_button(page, "Play").click()
    expect(place).to_have_text(f"Frame {len(frames)} of {len(frames)}")
    expect(find_button(page, "Play")).to_be_visible()


def test_the_inbox_keeps_what_is_typed_while_it_refreshes_and_the_server_is_away(site, page, sign_in):
    client, requests = sign_in("approve"), page.get_by_role("article")
    site.client.submit("refund", {"order": "of another project"})
    first = client.submit("refund", {"order": "A-1"})
    page.get_by_role("link", name="Approvals").click()
    expect(requests).to_contain_text(["A-1"])
    reason = requests.first.get_by_label("Reason")
    reason.fill("Too late")
    page.route("**/v1/**", lambda route: route.abort())
    expect(page.get_by_text("The server is unavailable")).to_be_visible()
    second = client.submit("refund", {"order": "A-2"})
    page.unroute("**/v1/**")
    expect(requests).to_have_count(2)
    expect(page.get_by_text("The server is unavailable")).to_have_count(0)
    expect(reason).to_be_focused()
    find_button(requests.first, "Reject").click()
    expect(requests).to_have_count(1)
    find_button(requests, "Approve").click()
    expect(page.get_by_text("Nothing waits for approval")).to_be_visible()
    assert first.result().error.message.endswith("Too late") and second.result(30).ok


def test_approvals_come_in_pages_without_the_workflows_that_wait_for_them(site):
    with skillq.Client(site.http_url, token=site.create_token("paged")) as client:
        (step,) = wait_until(client.submit("flow").approvals)
        later = [client.submit("refund").id for _ in range(2)]
    first, cursor = site.client.run_operation(overview.list_pending_approvals("paged", 0, 2))
    rest, end = site.client.run_operation(overview.list_pending_approvals("paged", int(cursor), 2))
    assert [job.job_id for job in first + rest] == [step.job_id, *later] and end is None
    assert site.client.run_operation(overview.get_overview(1, "paged"))[0].approvals == 3


def test_what_skills_and_callers_wrote_stays_text_and_fits_a_phone(site, page, sign_in):
    text = f"{MARKUP}\u202e{'w' * 300}"
    code = "import skillq\ndef run(**given):\n    print(*given)\n    open('<i>.html', 'w').close()\n"
    code += "    raise skillq.SkillError('BAD', next(iter(given)), details={'shapes': 1, 'big': 'x' * 50_000})"
    schema = {"type": "object", "properties": {text: {"description": text, "enum": [text]}}}
    site.add_skill("loud", code, schema, description=text, icon=MARKUP, tags=[MARKUP], examples=[text], confirm=True)
    job = sign_in("admin").submit("loud", {text: text}, files={"<b>.txt": b""})
    page.set_viewport_size({"width": 400, "height": 800})

    def check_text_stays_text(address):
        page.goto(f"/#/{address}")
        expect(page.locator("main")).to_contain_text("document.title=1")
        expect(page.locator("main img, #planted")).to_have_count(0)
        assert "\u202e" not in page.content() and "‹U+202E›" in page.content()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), address

    for address in ("catalog?q=loud", "catalog/loud", "catalog/loud?tab=try", "approvals"):
        check_text_stays_text(address)
    job.approve()
    assert job.result(30).error.code == "BAD"
    check_text_stays_text(f"traces/{job.id}")
    check_text_stays_text(f"jobs/{job.id}")
    expect(find_card(page, "Logs")).to_contain_text(MARKUP)
    expect(find_card(page, "Result")).to_contain_text("more characters")


def test_the_theme_follows_the_system_until_it_is_switched(page, sign_in):
    page.emulate_media(color_scheme="dark")
    sign_in()
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 22)")
    find_button(page, "Switch to light").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
