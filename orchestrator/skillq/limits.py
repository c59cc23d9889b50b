"""The fixed size limits of requests, and the resource limits that a skill or a grant may override."""

import contextlib
from typing import Annotated

import msgspec

from skillq_sandbox.constants import MAX_FILES, MAX_FILES_MB, MB

__all__ = ["MAX_FILES", "MAX_FILES_MB", "MB"]

MAX_INPUT_MB = 16
MAX_STORED_GB = 20  # A job's input files, and separately its output files, if a file store is configured.
MAX_CONTEXT_KB = 64
MAX_NOTE_KB = 256
MAX_REQUEST_CHARS = 1000  # The part of a natural-language request that is stored for search feedback and tuning.
MAX_DEPTH = 64  # Nesting of JSON, YAML and expressions.
MAX_DELAY_S = 10 * 365 * 86400
MAX_BUNDLE_MB = 64
MAX_BUNDLE_FILES = 5000
MAX_DOCUMENT_MB = 1  # One SKILL.md, schema or workflow file.
MAX_CALL_DEPTH = 8  # Nesting of `skillq.call`. job_hierarchy.lua has the same limit.
MAX_STEPS = 500  # The steps of one workflow.
MAX_ITEMS = 200_000  # The items of one `for_each` step.
MAX_PARALLEL = 1000  # The items of one `for_each` step that run concurrently.
MAX_GATHERED_MB = 128  # The collected results of one `for_each` step.

Seconds = Annotated[float, msgspec.Meta(gt=0, le=MAX_DELAY_S)]
Count = Annotated[int, msgspec.Meta(gt=0, le=1_000_000_000)]


class LimitOverrides(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The resource limits of a job. A field that is None leaves that limit at its default."""

    timeout_s: Seconds | None = None
    cpu_s: Seconds | None = None
    memory_mb: Count | None = None
    disk_mb: Count | None = None
    processes: Count | None = None
    output_mb: Annotated[float, msgspec.Meta(gt=0, le=256)] | None = None

    def get_overrides(self) -> dict[str, float]:
        """Return the limits that are set, by field name."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


def raise_open_file_limit() -> None:
    """Raise this process's soft limit on file descriptors to the hard limit, if the system allows it."""
    import resource  # Windows lacks this module.

    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
