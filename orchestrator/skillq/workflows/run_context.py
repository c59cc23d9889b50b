"""The immutable data of a workflow run: its input, its pinned skill versions and its step results.

Each is read from Redis on first use and then cached, so a worker can keep a `RunContext` between updates.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import msgspec

from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.gateway.gateway import Gateway, format_job_id
from skillq.gateway.masking import ValueMasker
from skillq.gateway.skill_route import FALLBACK_PIN_PREFIX
from skillq.gateway.skill_validator import SkillValidator
from skillq.jobs import job_data, job_queries
from skillq.jobs.workflow_claims import WorkflowRecord
from skillq.storage import keys
from skillq.storage.operations import HashRead, Operation, T
from skillq.workflows.input_inheritance import InputInheritance
from skillq.workflows.secret_values import SecretValues

StepResult = dict[str, Any]
"""A step's result. It has the fields of a job's result: `status`, `data`, `error`, `files` and so on."""

INPUT_KEY = ""
"""The result key under which the run's own input and input files are available, as `data` and `files`."""

_READ_BATCH_SIZE = 2000


class OperationRunner(Protocol):
    def __call__(self, operation: Operation[T], /) -> T: ...


class RunContext:
    def __init__(self, record: WorkflowRecord, gateway: Gateway, run_operation: OperationRunner) -> None:
        self.id = record.id
        self.name = record.skill
        self.digest = record.digest
        self.key_prefix = record.key_prefix
        self.job_capacity = record.job_capacity
        """How many jobs the next update may start, or None for no limit. The worker sets it from each claim."""
        self.cached_bytes = 0
        """The JSON size of all that is cached here, by which the worker bounds its memory."""
        self._results_hash = keys.RUN_RESULTS_PREFIX + (record.root_workflow_id or record.id)
        self._gateway = gateway
        self._run_operation = run_operation
        self._results: dict[str, StepResult] = {}
        self._inheritances: dict[str, InputInheritance] = {}

        names = ["input", "context", "links", "pins", "secrets"]
        if record.root:  # The input and context of a child job can refer to values that are stored once for all.
            fields = run_operation(job_data.get_fields(self.id, names))
        else:
            fields = run_operation(_read_hash_fields(keys.JOB_DATA_PREFIX + self.id, names))
        input_json, context_json, files_json, pins_json, secrets_json = fields
        self._pins: dict[str, str] = (
            self._decode_and_count(pins_json) if pins_json else run_operation(job_queries.get_workflow_pins(self.id))
        )
        run_input = self._decode_and_count(input_json or b"{}")
        self._results[INPUT_KEY] = {"data": run_input, "files": self._decode_and_count(files_json or b"[]")}
        self.context = self._decode_and_count(context_json or b"{}")

        self.secrets = SecretValues()
        self.secrets.add_values(msgspec.json.decode(secrets_json or b"[]"))
        validator = run_operation(gateway.get_validator(self.digest))
        self.secrets.add_values(ValueMasker.from_input(validator, run_input).plain_values)

    def derive_job_id(self, result_key: str, is_substitute: bool, resume_count: int) -> str:
        """Return the id of a step's job. Stored runs depend on the hashed text, so it must not change."""
        hashed_text = f"{self.id} {(result_key, is_substitute, resume_count)}"
        return format_job_id(hashlib.blake2b(hashed_text.encode(), digest_size=16).digest())

    def get_validator(self, reference: str) -> SkillValidator:
        """Return the validator of the version that the skill `reference` is pinned to."""
        return self._run_operation(self._gateway.get_validator(self._pins[reference]))

    def get_inheritance(self, reference: str) -> InputInheritance:
        """Return the inheritance rules of the version that the skill `reference` is pinned to."""
        if reference not in self._inheritances:
            validator = self.get_validator(reference)
            manifests = self._pinned_manifests if validator.manifest.calls else {}
            self._inheritances[reference] = InputInheritance(validator, manifests)
        return self._inheritances[reference]

    def get_stable_inheritance(self, reference: str) -> InputInheritance | None:
        """Return the rules of the stable version if `reference` is pinned to a canary, and otherwise None."""
        stable_reference = FALLBACK_PIN_PREFIX + reference
        return self.get_inheritance(stable_reference) if stable_reference in self._pins else None

    def get_result(self, result_key: str) -> StepResult:
        """Return a step result. Raises JOB_NOT_FOUND if it is neither cached nor in Redis."""
        if result_key not in self._results:
            (result_json,) = self.read_stored_results([result_key])
            if result_json is None:
                raise SkillqError("JOB_NOT_FOUND", f"The result of the step {result_key} is no longer in Redis.")
            self.cache_result(result_key, self.decode_result(result_json), len(result_json))
        return self._results[result_key]

    def cache_result(self, result_key: str, result: StepResult, size_bytes: int) -> None:
        self._results[result_key] = result
        self.cached_bytes += size_bytes

    def read_stored_results(self, result_keys: Sequence[str]) -> Iterator[bytes | None]:
        """Yield the JSON that Redis holds for each of `result_keys`, or None. This bypasses the cache."""
        for start in range(0, len(result_keys), _READ_BATCH_SIZE):
            fields = [self.key_prefix + key for key in result_keys[start : start + _READ_BATCH_SIZE]]
            yield from self._run_operation(_read_hash_fields(self._results_hash, fields))

    def read_job_input(self, job_id: str) -> bytes | None:
        """Return the input JSON of the job `job_id`, or None if that job has been deleted."""
        try:
            return self._run_operation(job_data.get_fields(job_id, ["input"]))[0]
        except SkillqError as error:
            if error.code != "JOB_NOT_FOUND":
                raise
            return None

    def decode_result(self, result_json: bytes) -> StepResult:
        """Decode a step's stored result, and move its list of `writeOnly` values into `self.secrets`."""
        result: StepResult = msgspec.json.decode(result_json)
        if "secrets" in result:
            self.secrets.add_values(result.pop("secrets"))
        return result

    def encode_result(self, result: StepResult) -> bytes:
        """Encode `result` for storage, together with the `writeOnly` values that it may contain."""
        result_json = msgspec.json.encode(result)
        secrets = self.secrets.select_for(result_json)
        return msgspec.json.encode(result | {"secrets": secrets}) if secrets else result_json

    def list_request_secrets(self, output_json: bytes) -> list[str]:
        """Return the `writeOnly` values that the run's own input, context or output may hold."""
        if not self.secrets:
            return []
        request_json = msgspec.json.encode([self._results[INPUT_KEY]["data"], self.context])
        return self.secrets.select_for(request_json + output_json)

    @cached_property
    def _pinned_manifests(self) -> dict[str, Manifest]:
        return {reference: self.get_validator(reference).manifest for reference in self._pins}

    def _decode_and_count(self, value_json: bytes) -> Any:
        self.cached_bytes += len(value_json)
        return msgspec.json.decode(value_json)


def _read_hash_fields(key: str, fields: list[str]) -> Operation[list[bytes | None]]:
    values: list[bytes | None] = yield HashRead(key, fields)
    return values
