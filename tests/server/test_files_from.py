"""`files_from` gives a job the input and output files of an earlier one."""

from skillq.llm_tools import definitions, execution

LIST_FILES = "import pathlib\n{str(p): p.read_text() for p in pathlib.Path().rglob('*.txt') if p.is_file()}"


def run_tool(client, wait_s=30, **arguments):
    tools = client.tools()
    calls = [execution.ToolCall("run_skill", arguments)]
    return client.run_operation(execution.run_tool_calls(client.service, tools, calls, None, wait_s))[0].value


def test_a_chain_of_jobs_accumulates_files_and_the_latest_content_wins(client_per_transport):
    assert (
        "input and output files"
        in definitions.GENERAL_TOOLS["run_skill"].schema["properties"]["files_from"]["description"]
    )
    result = run_tool(
        client_per_transport, name="echo", files={"given.txt": "1", "edited.txt": "old", "replaced": "file"}
    )
    for code in (
        "open('edited.txt', 'w').write('new')",
        "import os\nos.remove('replaced')\nos.mkdir('replaced')\nopen('replaced/inner.txt', 'w').write('3')",
        LIST_FILES,
    ):
        result = run_tool(client_per_transport, name="python.run", input={"code": code}, files_from=result["job_id"])
        assert result["status"] == "success", result
    assert result["data"]["result"] == {"given.txt": "1", "edited.txt": "new", "replaced/inner.txt": "3"}


def test_files_from_an_unfinished_job_is_refused(client_per_transport):
    job = client_per_transport.submit("nap.confirmed")
    assert run_tool(client_per_transport, name="echo", files_from=job.id)["error"]["code"] == "CONFLICT"
    assert job.cancel()


def test_deleted_and_renamed_input_files_are_not_passed_on(client_per_transport):
    files = {"kept.txt": "1", "old.txt": "2"} | {f"directory/{index}.txt": "3" for index in range(150)}
    code = "import os, shutil\nos.rename('old.txt', 'new.txt')\nshutil.rmtree('directory')"
    result = run_tool(client_per_transport, name="python.run", input={"code": code}, files=files)
    result = run_tool(client_per_transport, name="python.run", input={"code": LIST_FILES}, files_from=result["job_id"])
    assert result["data"]["result"] == {"kept.txt": "1", "new.txt": "2"}
