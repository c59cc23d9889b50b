"""Browser fixtures. Each test module defines its own `site` cluster."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import skillq


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is missing: apt-get install chromium"
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(site, browser):
    """A page that fails its test on a script error, a CSP violation, or a request to another origin."""
    faults = []
    with browser.new_context(base_url=site.http_url, reduced_motion="reduce") as context:
        context.expose_function("breached", faults.append)
        context.add_init_script("addEventListener('securitypolicyviolation', (e) => breached(e.violatedDirective))")
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda sent: sent.url.startswith(f"{site.http_url}/") or faults.append(sent.url))
        yield context.new_page()
    assert faults == []


@pytest.fixture
def sign_in(site, page):
    """Return a function that signs in to a new project and returns a client with the same token."""
    clients = []

    def sign_in(*rights):
        token = site.create_token(rights=rights)
        page.goto(f"/#token={token}")
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        clients.append(skillq.Client(site.http_url, token=token))
        return clients[-1]

    yield sign_in
    for client in clients:
        client.close()
