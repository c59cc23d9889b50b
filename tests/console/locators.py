"""Helpers that find elements of the console."""

from pathlib import Path


def find_button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def find_card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def read_download(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=name).click()
    return Path(download.value.path()).read_text()
