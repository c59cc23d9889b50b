"""`skillq.call`, which asks the worker to run another skill as a child job, and waits for the result."""

import _thread
import binascii
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from skillq.errors import SkillError
from skillq.runtime.input_encoding import encode_input
from skillq.runtime.job_context import CALL, current_job
from skillq.runtime.reply_encoding import DATA

_channel_lock = _thread.allocate_lock()


def call(name: str, input: Any = None, files: Mapping[str, bytes | str] | Iterable[str] = ()) -> Any:
    """Run the skill `name`, which must be in this skill's `calls`, as a child job, and return its data.

    `files` is a mapping of names to contents, or paths in the working directory. The child job's output files are
    written to the working directory. If the child job fails, this raises SkillError with its code.
    """
    job = current_job()
    if not job._may_call:
        raise SkillError("FORBIDDEN", f"{job.skill} declares no calls. Add `calls: [{name}]` to it.")
    if not isinstance(files, Mapping):
        files = {os.fspath(path): _read_file(os.path.join(job.workdir, path)) for path in files}
    encoded_files = {path: _encode_base64(content) for path, content in files.items()}
    try:
        request = encode_input({"name": name, "input": input, "files": encoded_files})
    except ValueError as error:
        raise SkillError("INVALID_INPUT", f"The input for {name} cannot be sent: {error}.") from None
    # Each message is one line: a type byte, then JSON. The reply's type is DATA, or else it holds an error.
    with _channel_lock, open(job._channel_fd, "rb", closefd=False) as channel:
        job._send(CALL + request)
        reply_line = channel.readline()
    reply = json.loads(reply_line[1:])
    if reply_line[:1] != DATA:
        raise SkillError(**reply)
    for path, content in reply["files"].items():
        output_path = os.path.join(job.workdir, path)
        os.makedirs(os.path.dirname(output_path), exist_ok=True)
        with open(output_path, "wb") as file:
            file.write(binascii.a2b_base64(content))
    return reply["data"]


def _encode_base64(content: bytes | str) -> str:
    return binascii.b2a_base64(content.encode() if isinstance(content, str) else content, newline=False).decode()


def _read_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
