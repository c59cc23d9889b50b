"""The examples of docs/integrations.md, as they stand there. Only the model is scripted."""

import asyncio
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import mcp
import pytest

PAGE = (Path(__file__).parents[2] / "docs/integrations.md").read_text()


def read_example(heading):
    return re.search(r"```\w+\n(.*?)^```", PAGE.partition(f"## {heading}\n")[2], re.M | re.S)[1]


@pytest.fixture
def run_program(http_cluster, make_token_client, tmp_path):
    environment = (
        http_cluster.environment | make_token_client().environment | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    )
    return lambda *argv, **variables: subprocess.check_output(
        argv, cwd=tmp_path, env=environment | variables, text=True, timeout=100
    )


@pytest.fixture
def model_environment():
    """Calls one tool, then repeats what the tool said."""

    class ScriptedModelHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = json.dumps(
                self.build_chat_completion(request) if "messages" in request else self.build_response(request)
            ).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def build_chat_completion(self, request):
            assert "python_run" in [tool["function"]["name"] for tool in request["tools"]]
            call = {"id": "c", "type": "function", "function": {"name": "python_run", "arguments": '{"code": "6 * 7"}'}}
            message_fields = (
                {"content": last["content"]}
                if (last := request["messages"][-1])["role"] == "tool"
                else {"tool_calls": [call]}
            )
            return {"choices": [{"message": {"role": "assistant", **message_fields}}]}

        def build_response(self, request):
            assert "run_skill" in [tool["name"] for tool in request["tools"]]
            arguments = json.dumps({"name": "python.run", "input": {"code": "6 * 7"}})
            item = {"type": "function_call", "call_id": "c", "name": "run_skill", "arguments": arguments}
            if output := request["input"][-1].get("output"):
                text = {"type": "output_text", "text": str(output), "annotations": []}
                item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]}
            return {"id": "r", "output": [item]}

    with http.server.HTTPServer(("127.0.0.1", 0), ScriptedModelHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "OPENAI_API_KEY": "none",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        server.shutdown()


def test_the_curl_example_runs(run_program):
    output = run_program("bash", "-eo", "pipefail", "-c", read_example("curl"))
    assert '"result":42' in output
    assert "event: result" in output
    assert "007,1.50" in output


def test_the_fastapi_example_runs(run_program):
    test_code = """
from fastapi.testclient import TestClient
with TestClient(app) as browser:
    print(browser.post("/profile", content="a\\n1").json()["rows"], browser.post("/profile").status_code)"""
    assert run_program(sys.executable, "-c", read_example("A FastAPI app") + test_code) == "1 422\n"


def test_the_mcp_host_example_runs(make_token_client):
    config = json.loads(read_example("An MCP host"))["mcpServers"]["skillq"]
    token_environment = make_token_client().environment
    assert config["env"].keys() == token_environment.keys()
    config["env"] = token_environment | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    async def call_profile_tool():
        async with mcp.Client(mcp.StdioServerParameters(**config)) as session:
            return await session.call_tool("data_profile", {"file": "none.csv"})

    assert asyncio.run(call_profile_tool()).structured_content["error"]["code"] == "NO_FILE"


@pytest.mark.parametrize("heading", ["The OpenAI Agents SDK", "Your own loop"])
def test_an_agent_example_runs(run_program, model_environment, heading):
    assert '"result":42' in run_program(sys.executable, "-c", read_example(heading), **model_environment)
