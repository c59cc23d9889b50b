"""Helpers that the authorization tests share."""

import pytest

import skillq


def get_error_code(function, *args, **kwargs):
    with pytest.raises(skillq.SkillqError) as raised:
        function(*args, **kwargs)
    return raised.value.code


def call_tool(client, tool, **arguments):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    response = client.http.post("/mcp", json=message, headers={"Accept": "application/json, text/event-stream"})
    return response.json()["result"]
