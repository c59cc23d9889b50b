"""Export a span for each finished job over OTLP, if the worker's environment names an endpoint.

Spans are built from job records, so a workflow has a span although no process runs it from start to end.
"""

import os
from typing import Any

from skillq import trace_context
from skillq.analytics import traces
from skillq.errors import SkillqError
from skillq_workers.worker_context import WorkerContext

_BATCH_SIZE = 1000
_ATTRIBUTE_FIELDS = ("skill", "version", "domain", "status", "attempts", "worker", "project", "step")
_NS_PER_US = 1000


class SpanExporter:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._otlp_exporter = None
        if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            try:
                from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
                from opentelemetry.sdk.resources import Resource
            except ImportError:
                raise SkillqError("MISSING_DEPENDENCY", "An OTLP endpoint is set. Install skillq[otel].") from None
            self._otlp_exporter = OTLPSpanExporter()
            self._resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "skillq")})

    def export_spans(self) -> None:
        """Export the spans that are queued in Redis. A stopping worker exports only one batch."""
        while self._otlp_exporter and (jobs := self._worker.try_operation(traces.pop_spans(_BATCH_SIZE))):
            self._otlp_exporter.export([self._build_span(job) for job in jobs])
            if len(jobs) < _BATCH_SIZE or self._worker.is_stopping:
                return

    def _build_span(self, job: dict[str, Any]) -> Any:
        """Return the span of the job record `job`, whose times are in microseconds."""
        from opentelemetry.sdk.trace import Event, ReadableSpan
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        if "traceparent" in job:
            _, trace_id, parent_span_id, _ = job["traceparent"].split("-")
        else:  # The caller was not in a trace, so the root job begins one.
            trace_id = job.get("root", job["id"]).replace("-", "")
            parent_span_id = ""
        if "parent" in job:
            parent_span_id = trace_context.get_span_id(job["parent"])

        def build_context(span_id: str) -> SpanContext:
            return SpanContext(int(trace_id, 16), int(span_id, 16), False, TraceFlags(TraceFlags.SAMPLED))

        attributes = {f"skillq.{name}": job[name] for name in _ATTRIBUTE_FIELDS if name in job}
        attributes["skillq.job_id"] = job["id"]
        if "code" in job:
            attributes["error.type"] = job["code"]
        return ReadableSpan(
            name=job["skill"],
            context=build_context(trace_context.get_span_id(job["id"])),
            parent=build_context(parent_span_id) if parent_span_id else None,
            resource=self._resource,
            attributes=attributes,
            events=[Event("started", timestamp=int(job["started"]) * _NS_PER_US)] if "started" in job else [],
            kind=SpanKind.CONSUMER,
            status=Status(StatusCode.ERROR, job["code"]) if job["status"] == "error" else Status(),
            start_time=int(job["created"]) * _NS_PER_US,
            end_time=int(job["ended"]) * _NS_PER_US,
            instrumentation_scope=InstrumentationScope("skillq"),
        )
