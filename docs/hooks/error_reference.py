"""Generates the reference of error codes from `skillq.errors`."""

from rendering import join_blocks, render_code, render_table

from skillq.errors import ERROR_CODES, RETRYABLE_CODES

_INTRODUCTION = """\
A failed job has one of these codes in `result.error.code`, and a `SkillqError` has one in `code`. The codes are the
same in Python, the command line, HTTP and MCP. A skill can [define its own codes](../skills.md#directory-skills).

An error's `retryable` field can differ from the default of its code."""


def render_page() -> str:
    rows = [
        [render_code(code), "yes" if code in RETRYABLE_CODES else "no", description]
        for code, description in sorted(ERROR_CODES.items())
    ]
    return join_blocks(["# Error codes", _INTRODUCTION, render_table(["Code", "Retryable", "Meaning"], rows)])
