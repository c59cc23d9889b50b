"""The script loader includes the library definitions that a script reaches, and no others."""

import re

import pytest

from skillq.storage import script_loader

LIBRARY = """
local LIMIT = 2 * SECOND -- A comment that mentions unused_function.
local LABEL = 'LIMIT -- unused_function'
local forward_declared

local function unused_function()
  return 1
end

function forward_declared()
  return {LIMIT, LABEL}
end

local function used_function(record)
  return record.unused_function or forward_declared()
end
"""


@pytest.fixture
def assemble_body(monkeypatch):
    """Returns a function that assembles a script body with LIBRARY."""
    read_source = script_loader._read_source

    def assemble_sample(body, prefix="test:"):
        sources = {"sample_library": LIBRARY, "sample_script": f"-- uses: sample_library\n{body}"}
        monkeypatch.setattr(
            script_loader, "_read_source", lambda directory, name: sources.get(name) or read_source(directory, name)
        )
        _, source = script_loader.assemble_script.__wrapped__("sample_script", prefix, 0)
        return source

    return assemble_sample


def test_definition_named_only_in_a_comment_string_or_field_is_omitted(assemble_body):
    source = assemble_body("return used_function({})")
    assert "function used_function" in source
    assert "function unused_function" not in source


def test_constants_are_substituted_outside_strings(assemble_body, redis_server):
    source = assemble_body("return used_function({})")
    assert redis_server.client.eval(source, 0) == [2_000_000, "LIMIT -- unused_function"]


def test_script_reads_python_and_library_constants(assemble_body, redis_server):
    source = assemble_body("return {PREFIX, JOB_PREFIX, LIMIT, #FILE_MARKER, #HISTOGRAM_BOUNDS_S}", prefix="a'\\é:")
    assert redis_server.client.eval(source, 0) == ["a'\\é:", "job:", 2_000_000, 8, 8]


@pytest.mark.parametrize("name", script_loader.list_script_names())
def test_script_compiles_in_redis(name, redis_server):
    sha, source = script_loader.assemble_script(name, "test:", 0)
    assert redis_server.client.script_load(source) == sha


def test_each_script_is_called_from_exactly_one_place():
    package_directory = script_loader.LUA_DIRECTORY.parents[1]
    source = "\n".join(path.read_text("utf-8") for path in package_directory.rglob("*.py"))
    called_names = re.findall(r'ScriptCall\(\s*"(\w+)"', source)
    assert sorted(called_names) == script_loader.list_script_names()
