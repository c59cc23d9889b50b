"""HTTP and MCP benchmark clients. They use raw streams, because a client library would take CPU from the server."""

import asyncio
import itertools
import re
from asyncio.subprocess import PIPE
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import uvloop

from benchmarks.timing import Target
from benchmarks.workloads import Call

CONNECTIONS = 64
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Http(Target):
    def __init__(self, url: str, token: str, priority: int) -> None:
        self._address, self._priority, self._loop = urlsplit(url), priority, uvloop.new_event_loop()
        self._headers = (
            f"Host: {self._address.netloc}\r\nAuthorization: Bearer {token}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
        )
        self._idle: list[Connection] = []

    def run_one(self, call: Call) -> Any:
        return self._loop.run_until_complete(self._run_call(call))

    def run_individually(self, calls: list[Call]) -> list[Any]:
        answers, waiting = [None] * len(calls), enumerate(calls)

        async def send_requests() -> None:
            for n, call in waiting:
                answers[n] = await self._run_call(call)

        self._loop.run_until_complete(
            asyncio.gather(*(self._loop.create_task(send_requests()) for _ in range(CONNECTIONS)))
        )
        return answers

    def copy_file(self, source: Path, directory: Path) -> None:
        async def transfer_file() -> None:
            upload = msgspec.json.decode(await self._send_request("POST /v1/files", source.read_bytes()))
            files = {source.name: {"id": upload["id"]}}
            job = await self._post_json("/v1/jobs?wait=60", {"skill": "bench.copy", "input": {}, "files": files})
            (directory / "out").write_bytes(await self._send_request(f"GET /v1/jobs/{job['job_id']}/files/out"))

        self._loop.run_until_complete(transfer_file())

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()
        self._loop.run_until_complete(asyncio.sleep(0))
        self._loop.close()

    async def _run_call(self, call: Call) -> Any:
        job = {"skill": call.skill, "input": call.job_input, "priority": self._priority}
        return (await self._post_json("/v1/jobs?wait=60", job))["data"]

    async def _post_json(self, path: str, value: Any) -> Any:
        return msgspec.json.decode(await self._send_request(f"POST {path}", msgspec.json.encode(value)))

    async def _send_request(self, line: str, body: bytes = b"") -> bytes:
        reader, writer = self._idle.pop() if self._idle else await self._open_connection()
        writer.writelines([f"{line} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n".encode(), body])
        head = await reader.readuntil(b"\r\n\r\n")
        (length,) = re.findall(rb"content-length: (\d+)", head)
        content = await reader.readexactly(int(length))
        assert head.startswith(b"HTTP/1.1 2"), content[:300]
        self._idle.append((reader, writer))
        return content

    async def _open_connection(self) -> Connection:
        return await asyncio.open_connection(self._address.hostname, self._address.port, limit=2**24)


class Mcp(Http):
    async def _run_call(self, call: Call) -> Any:
        tool, arguments = (
            ("run_skill_script", {"name": call.skill, **call.job_input})
            if "script" in call.job_input
            else ("run_skill", {"name": call.skill, "input": call.job_input})
        )
        result = (await self._call_method("tools/call", name=tool, arguments=arguments))["structuredContent"]
        if result.get("truncated"):
            whole = await self._call_method("resources/read", uri=f"skillq://jobs/{result['job_id']}")
            result = msgspec.json.decode(whole["contents"][0]["text"])
        return result["data"]

    async def _call_method(self, method: str, **params: Any) -> Any:
        return (await self._post_json("/mcp", {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))[
            "result"
        ]


class StdioMcp(Mcp):
    def __init__(self, argv: list[Any], environment: dict[str, str]) -> None:
        super().__init__("", "", 0)
        self._ids, self._waiting = itertools.count(), dict[int, asyncio.Future[Any]]()
        self._server: Any = self._loop.run_until_complete(
            asyncio.create_subprocess_exec(*argv, env=environment, stdin=PIPE, stdout=PIPE, limit=2**26)
        )
        self._reading = self._loop.create_task(self._read_responses())
        client_info = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "bench", "version": "1"},
        }
        self._loop.run_until_complete(self._call_method("initialize", **client_info))
        self._send_message(method="notifications/initialized")

    def close(self) -> None:
        self._server.stdin.close()
        self._loop.run_until_complete(asyncio.gather(self._reading, self._loop.create_task(self._server.wait())))
        super().close()

    async def _call_method(self, method: str, **params: Any) -> Any:
        response_future = self._waiting[number := next(self._ids)] = self._loop.create_future()
        self._send_message(id=number, method=method, params=params)
        return (await response_future)["result"]

    def _send_message(self, **message: Any) -> None:
        self._server.stdin.write(msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n")

    async def _read_responses(self) -> None:
        async for line in self._server.stdout:
            if "id" in (message := msgspec.json.decode(line)):
                self._waiting.pop(message["id"]).set_result(message)
