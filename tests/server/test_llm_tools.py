import asyncio
import base64
import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import anthropic.types
import httpx2
import mcp
import openai.types.chat
import pytest
from mcp.client.streamable_http import streamable_http_client

from skillq.llm_tools.definitions import GENERAL_TOOLS
from tests.harness import SKILLQ, read_start_records

TOOLS = ["search_skills", "load_skill", "read_skill_resource", "run_skill", "run_skill_script", "get_job", "cancel_job"]


@contextlib.asynccontextmanager
async def open_mcp_session(cluster, client, transport, **options):
    if transport == "stdio":
        argv = [*SKILLQ[1:], "mcp", "--skill", "add", "--context", '{"user": 1}', "--wait", "1"]
        server = mcp.StdioServerParameters(command=SKILLQ[0], args=argv, env=cluster.environment | client.environment)
        async with mcp.Client(server, **options) as session:
            yield session
        return
    headers = {"Authorization": f"Bearer {client.token}", "Skillq-Context": '{"user": 1}'}
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http,
        mcp.Client(streamable_http_client(f"{cluster.http_url}/mcp?skill=add", http_client=http), **options) as session,
    ):
        yield session


@pytest.mark.parametrize(("transport", "mode"), [("stdio", "auto"), ("http", "auto"), ("http", "legacy")])
def test_the_python_mcp_client_uses_every_tool(http_cluster, make_token_client, transport, mode):
    http_cluster.add_skill(
        "giraffe",
        None,
        description="Counts giraffes",
        files={"a.py": "import sys; open('out.txt', 'w').write(sys.argv[1] + open('in').read())"},
    )

    async def use_tools():
        async with open_mcp_session(http_cluster, make_token_client(), transport, mode=mode) as session:

            async def call_tool(tool, **arguments):
                return await session.call_tool(tool, arguments)

            assert [tool.name for tool in (await session.list_tools()).tools] == [*TOOLS, "add"]
            assert (await call_tool("search_skills", query="how many giraffes")).structured_content["skills"][0][
                "name"
            ] == "giraffe"
            assert (await call_tool("load_skill", name="giraffe")).structured_content["scripts"] == ["a.py"]
            assert "sys.argv" in (await call_tool("read_skill_resource", name="giraffe", path="a.py")).content[0].text
            script_result = await call_tool(
                "run_skill_script", name="giraffe", script="a.py", args=["x"], files={"in": "y"}
            )
            job_id = script_result.structured_content["job_id"]
            assert (await call_tool("get_job", job_id=job_id, file="out.txt")).content[0].text == "xy"
            assert (
                base64.b64decode((await session.read_resource(script_result.content[1].uri)).contents[0].blob) == b"xy"
            )
            assert not (
                await call_tool("run_skill", name="shout_file", input={"name": "out.txt"}, files_from=job_id)
            ).is_error
            assert (await call_tool("add", a="2")).structured_content["data"] == 3
            assert (await call_tool("run_skill", name="probe", input="{}")).structured_content["data"]["context"] == {
                "user": 1
            }

            for invalid_arguments in (
                {"name": "add", "input": {"a": "x"}},
                {"name": "probe", "context": {"user": 2}},
                {},
            ):
                refused = await call_tool("run_skill", **invalid_arguments)
                assert refused.is_error
                assert refused.structured_content["error"]["code"] == "INVALID_INPUT"
            waiting = (await call_tool("run_skill", name="nap.confirmed")).structured_content
            assert waiting["status"] == "waiting"
            assert "A person must approve" in waiting["note"]
            assert (await call_tool("cancel_job", job_id=waiting["job_id"])).structured_content["status"] == "cancelled"

            long_result = await call_tool("run_skill", name="echo", input={"value": "x" * 30_000 + "END"})
            assert len(long_result.model_dump_json()) < 45_000
            assert "offset=20000" in long_result.content[0].text
            assert (
                "END"
                in (await call_tool("get_job", job_id=long_result.structured_content["job_id"], offset=20_000))
                .content[0]
                .text
            )
            assert "END" in (await session.read_resource(long_result.content[-1].uri)).contents[0].text
            if transport == "stdio":
                slow = (await call_tool("run_skill", name="nap", input={"seconds": 1.5})).structured_content
                assert slow["status"] == "running"
                assert "get_job" in slow["note"]
                assert (await call_tool("get_job", job_id=slow["job_id"])).structured_content["status"] == "success"

    asyncio.run(use_tools())


def test_the_typescript_mcp_client_lists_and_calls_tools(http_cluster, tmp_path):
    shutil.copy(Path(__file__).parent / "clients/mcp.mjs", tmp_path)
    install = [
        "npm",
        "install",
        "--silent",
        "--no-audit",
        "--no-fund",
        "--prefix",
        tmp_path,
        "@modelcontextprotocol/client@2.6.0",
    ]
    subprocess.run(install, check=True)
    for server_argv, variables in (
        ([f"{http_cluster.http_url}/mcp"], {"SKILLQ_TOKEN": http_cluster.create_token()}),
        ([*SKILLQ, "mcp"], {}),
    ):
        output = subprocess.check_output(
            ["node", "mcp.mjs", *server_argv], cwd=tmp_path, env=http_cluster.environment | variables, timeout=60
        )
        assert json.loads(output) == [7, 42]


def test_exported_tools_have_plain_unique_names_and_object_schemas(cluster):
    union_schema = {
        "anyOf": [{"properties": {"a": {"type": "string"}}, "required": ["a"]}, {"properties": {"b": True}}]
    }
    for name in ("a.b", "a_b", "get.job", "x" * 60 + "1", "x" * 60 + "2", "c.d"):
        cluster.add_skill(name, schema=union_schema, tags=["Chosen"])
    cluster.add_skill("other")
    assert [tool["name"] for tool in cluster.client.tools().anthropic] == TOOLS == list(GENERAL_TOOLS)
    functions = [tool["function"] for tool in cluster.client.tools(tags="chosen").openai]
    names = [item["name"] for item in functions]
    assert len({*names}) == 7
    assert {"get_job", "c_d"} < {*names}
    assert all(re.fullmatch(r"[\w-]{1,48}", name) for name in names)
    assert functions[1]["parameters"] == {
        "type": "object",
        "properties": {"a": {"type": "string"}, "b": {}},
        "required": [],
    }


def test_tool_calls_run_in_parallel_and_failures_come_back_as_results(client_per_transport, tmp_path):
    tools = client_per_transport.tools(["nap", "add", "work"])
    trace = str(tmp_path / "t")
    # The first ends only once the second has begun.
    calls = [
        ("nap", json.dumps({"until": trace})),
        ("nap", json.dumps({"trace": trace})),
        ("add", '{"a": '),
        ("add", ""),
    ]
    calls += [("work", '{"fail": "BOOM"}'), ("\ud800", "{}"), ("run_skill", '{"name": "echo"}')]
    message = openai.types.chat.ChatCompletionMessage(
        role="assistant",
        tool_calls=[
            {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": text}}
            for n, (name, text) in enumerate(calls)
        ],
    )
    messages = client_per_transport.run_tool_calls(tools, message, timeout=20)
    assert [(item["role"], item["tool_call_id"]) for item in messages] == [("tool", f"c{n}") for n in range(7)]
    codes = [json.loads(item["content"]).get("error", {}).get("code") for item in messages]
    assert codes == [None, None, "INVALID_INPUT", "INVALID_INPUT", "BOOM", "SKILL_NOT_FOUND", "SKILL_NOT_FOUND"]
    assert len(read_start_records(trace)) == 1

    blocks = [
        anthropic.types.TextBlock(type="text", text="Well"),
        anthropic.types.ToolUseBlock(type="tool_use", id="t", name="add", input={"a": 1}),
    ]
    (reply,) = client_per_transport.run_tool_calls(tools, blocks)
    assert reply["role"] == "user"
    assert [(item["tool_use_id"], item["is_error"]) for item in reply["content"]] == [("t", False)]
    (output,) = client_per_transport.run_tool_calls(
        tools, {"output": [{"type": "function_call", "call_id": "r", "name": "add", "arguments": '{"a": 1}'}]}
    )
    assert (output["call_id"], json.loads(output["output"])["data"]) == ("r", 2)
    assert client_per_transport.run_tool_calls(tools, {"role": "assistant", "content": "Done"}) == []
