"""Stores the records of a job's at-most-once calls, so that a later attempt or a retry does not repeat them.

The records belong to the origin: the outermost job of a chain of calls. submit_jobs.lua stores a new call's record.
"""

import msgspec

from skillq.storage.operations import Operation, ScriptCall


class CallRecord(msgspec.Struct, omit_defaults=True):
    """It is stored under these field names."""

    key: str
    """Identifies the call by its request, and by the requests of the calls that enclose it."""
    skill: str
    job_id: str
    origin_attempt: str = ""
    """The origin's job id and attempt number."""
    caller_id: str = ""
    caller_attempt: int = 0
    is_in_doubt: bool = False
    """An earlier job for this call may have taken effect."""

    def is_rerun_of(self, earlier: "CallRecord") -> bool:
        """Return whether this call comes from a later attempt or retry of the execution that made `earlier`."""
        is_later_attempt = self.caller_id == earlier.caller_id and self.caller_attempt != earlier.caller_attempt
        return is_later_attempt or self.origin_attempt != earlier.origin_attempt


def list_call_records(origin_id: str) -> Operation[list[CallRecord]]:
    reply = yield ScriptCall("list_call_records", [origin_id])
    return [msgspec.json.decode(record_json, type=CallRecord) for record_json in reply]


def save_call_record(origin_id: str, record: CallRecord) -> Operation[None]:
    """Replace the record of `origin_id` that has the key of `record`."""
    yield ScriptCall("save_call_record", [origin_id, record.key, msgspec.json.encode(record)])
