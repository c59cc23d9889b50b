"""The messages between a runner in the worker and its function process.

The runner sends batches: a four-byte length, then a MessagePack list of `FunctionRequest`. The process sends lines:

    READY                                   once, after the start hooks. If a hook raises, an error reply instead
    PROGRESS<json>, CALL<json>              from `skillq.progress` and `skillq.call` (see runtime/job_context.py)
    RETIRING                                before the result of a job that did not succeed and left a task, thread
                                            or process running. The process must not get further jobs
    RESULT<seconds> <used workdir> <reply>  for each job. `used workdir` is 0 or 1

A process in CONCURRENT_MODE prefixes those lines, except READY, with the job id and a space. It also receives batches
of job ids to cancel, and it sends:

    <job id> STARTED                        when a job starts
    CANCEL_ACK                              for each batch of job ids, which shows that its event loop is responsive
    UNSTOPPABLE                             if only killing the process can stop what a job left running
"""

import msgspec

READY = b"ready"
RESULT = b"R"
STARTED = b"S"
RETIRING = b"X"
CANCEL_ACK = b"heard"
UNSTOPPABLE = b"unstoppable"

# The first message to the fork server selects the kind of process.
SEQUENTIAL_MODE = b"1"
CONCURRENT_MODE = b"N"

BATCH_LENGTH_BYTES = 4


class FunctionRequest(msgspec.Struct, array_like=True):
    job_id: str
    skill: str
    digest: str
    attempt: int
    input: bytes
    job_fields: bytes
    """The other fields of `CurrentJob`, as a JSON object: context, config, may_call, project and traceparent."""
    workdir: str
    has_files: bool
    max_reply_bytes: int
