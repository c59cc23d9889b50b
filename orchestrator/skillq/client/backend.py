"""What `Client` and `AsyncClient` share: the choice of service and transport, and the validation of arguments."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillq.client.result_prefetch import ResultPrefetcher
from skillq.errors import SkillqError
from skillq.gateway.submit_options import JobOptions
from skillq.local.stack import LocalStack
from skillq.releases.publishing import PublishReport
from skillq.results import File, Result, Schedule, SearchResults
from skillq.service import JobRequest, SearchQuery, Service, ServiceCache, ServiceProtocol, arguments
from skillq.settings import Settings
from skillq.storage.operations import Operation
from skillq.storage.redis_config import RedisConfig
from skillq.storage.sync_transport import RedisTransport

if TYPE_CHECKING:  # Methods import these modules on first use, because most programs never need them.
    from skillq.http_client.transport import AsyncHttpTransport, HttpTransport
    from skillq.llm_tools.definitions import Tools
    from skillq.releases.rollout import Release
    from skillq.search.feedback import LabelledRequest
    from skillq.storage.async_transport import AsyncRedisTransport

_MAX_QUERY_LENGTH = 4000
_MAX_HIT_COUNT = 1000

WorkflowSource = str | Mapping[str, Any]
"""A workflow as YAML text, or as the parsed value."""


class ClientBackend:
    """Selects HTTP for an http or https URL, Redis for any other URL, and a local stack for none.

    The methods that return an operation validate the arguments of the `Client` method with the same purpose.
    """

    def __init__(self, url: str | None, token: str | None, prefix: str | None) -> None:
        settings = Settings.load(url, prefix, token)
        self._settings = settings
        self._last_prefetcher: ResultPrefetcher | None = None
        self.service: ServiceProtocol
        self.local_stack: LocalStack | None = None
        self.redis_config: RedisConfig | None = None
        if settings.is_remote:
            from skillq.http_client.service import HttpService

            self.service = HttpService()
            return
        if token or (settings.token and not url):  # Continuing as the operator would drop the token's limits.
            message = "A token requires the http or https URL of `skillq serve` in SKILLQ_URL."
            raise SkillqError("INVALID_INPUT", message)
        if settings.url:
            self.redis_config = RedisConfig.from_url(settings.url, settings.prefix)
        else:
            self.local_stack = LocalStack.for_working_directory(settings)
            self.redis_config = self.local_stack.endpoint
        self.service = Service(ServiceCache(), replace=self.local_stack is not None)

    def create_transport(self) -> "RedisTransport | HttpTransport":
        if self.redis_config:
            return RedisTransport(self.redis_config)
        from skillq.http_client.transport import HttpTransport

        return HttpTransport(self._settings.url or "", self._settings.token)

    def create_async_transport(self) -> "AsyncRedisTransport | AsyncHttpTransport":
        if self.redis_config:
            from skillq.storage.async_transport import AsyncRedisTransport

            return AsyncRedisTransport(self.redis_config)
        from skillq.http_client.transport import AsyncHttpTransport

        return AsyncHttpTransport(self._settings.url or "", self._settings.token)

    def create_prefetcher(self, job_id: str) -> ResultPrefetcher:
        """Return the prefetcher of a job that was just submitted, linked to that of the previous job."""
        prefetcher = ResultPrefetcher(job_id, self._last_prefetcher)
        self._last_prefetcher = prefetcher
        return prefetcher

    def run_job(self, request: JobRequest, timeout_s: float | None) -> Operation[Result]:
        return self.service.run_job(request, arguments.check_timeout(timeout_s))

    def map_inputs(self, skill: str, options: JobOptions, window: int, timeout_s: float | None) -> Operation[None]:
        window = arguments.check_count("window", window)
        return self.service.map_inputs(skill, options, window, arguments.check_timeout(timeout_s))

    def set_schedule(self, schedule: Schedule) -> Operation[Schedule]:
        for name in ("name", "skill", "cron", "timezone"):
            arguments.check_identifier(name, schedule[name])
        return self.service.set_schedule(schedule)

    def roll_back(self, skill: str, to: str | None, reason: str) -> Operation["Release"]:
        to = arguments.check_optional_identifier("to", to)
        return self.service.analytics.roll_back(skill, to, arguments.normalize_text("reason", reason))

    def confirm_skills(self, request: str, skills: Sequence[str]) -> Operation[None]:
        label = (arguments.normalize_text("request", request), arguments.check_identifiers("skills", skills))
        return self.service.analytics.save_labels([label])

    def send_feedback(
        self, job_id: str, right: bool, should_be: str | None, note: str, request: str | None
    ) -> Operation["LabelledRequest"]:
        should_be = arguments.check_optional_identifier("should_be", should_be)
        # The service truncates these after it has masked them, so that no part of a secret remains.
        note = arguments.normalize_text("note", note, max_length=None)
        request = arguments.normalize_text("request", request, max_length=None)
        return self.service.analytics.record_feedback(job_id, bool(right), should_be, note, request)

    def search_skills(
        self, text: str, limit: int, tags: Sequence[str], domains: Sequence[str]
    ) -> Operation[SearchResults]:
        query = SearchQuery(
            text=arguments.normalize_text("query", text, _MAX_QUERY_LENGTH),
            limit=min(arguments.check_count("limit", limit), _MAX_HIT_COUNT),
            tags=arguments.check_identifiers("tags", tags),
            domains=arguments.check_identifiers("domains", domains),
        )
        return self.service.search_skills(query)

    def publish_source(
        self, source: str | os.PathLike[str], namespace: str | None, *, canary: float | None, **flags: bool
    ) -> Operation[PublishReport]:
        """Load the skills at `source` now, which blocks, and return the operation that publishes them."""
        from skillq.loaders.sources import load_source

        namespace = arguments.check_optional_identifier("namespace", namespace)
        collection, source_name = load_source(os.fspath(source), namespace)
        if canary is not None and type(canary) not in (int, float):
            raise SkillqError("INVALID_INPUT", f"canary must be a percentage or None, got {canary!a:.60}.")
        flags = {name: bool(value) for name, value in flags.items()}
        return self.service.publish_skills({source_name: collection}, canary=canary, **flags)

    def build_tools(self, skills: Sequence[str], tags: Sequence[str], domains: Sequence[str]) -> Operation["Tools"]:
        from skillq.llm_tools import definitions

        selector = definitions.SkillSelector(
            skills=arguments.check_identifiers("skills", skills),
            tags=arguments.check_identifiers("tags", tags),
            domains=arguments.check_identifiers("domains", domains),
        )
        return definitions.build_tools(self.service, selector)

    def run_tool_calls(
        self, tools: "Tools", reply: Any, context: Mapping[str, Any] | None, timeout_s: float
    ) -> Operation[list[Any]]:
        from skillq.llm_tools import provider_formats

        arguments.check_timeout(timeout_s)
        return provider_formats.answer_tool_calls(self.service, tools, reply, context, timeout_s)

    def save_files(self, job_id: str, directory: str | os.PathLike[str], is_input: bool) -> Operation[list[Path]]:
        """Write the job's output files, or with `is_input` its input files, below `directory`. Return their paths."""
        output_files: list[File] = []
        if is_input:
            names = (yield from self.service.analytics.inspect_job(job_id)).files
        else:
            output_files = (yield from self.service.wait_for_result(job_id, 0)).files
            names = [file.name for file in output_files]
        root = Path(directory)
        paths = [root / name for name in names]
        for name, path in zip(names, paths, strict=True):
            if not path.resolve().is_relative_to(root.resolve()):
                raise SkillqError("ACCESS_DENIED", f'"{name}" would be written outside {root}.')
            path.parent.mkdir(parents=True, exist_ok=True)
            yield from self.service.save_file(job_id, name, output_files, is_input, path)
        return paths
