"""The baseline over HTTP: FastAPI in front of stock Celery. It checks no token."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import anyio.to_thread
import fastapi
import pydantic

from benchmarks import celery_baseline


class Numbers(pydantic.BaseModel):
    a: int
    b: int


class NewJob(pydantic.BaseModel):
    skill: str
    input: Numbers


@contextlib.asynccontextmanager
async def configure_thread_pool(_: fastapi.FastAPI) -> AsyncIterator[None]:
    # Celery can only wait by blocking, so each request gets a thread and a connection.
    anyio.to_thread.current_default_thread_limiter().total_tokens = celery_baseline.app.conf.broker_pool_limit = 64
    yield


api = fastapi.FastAPI(lifespan=configure_thread_pool)


@api.post("/v1/jobs")
def submit_job(job: NewJob, wait: float) -> dict[str, Any]:
    return {"data": celery_baseline.app.send_task("add", [job.input.a, job.input.b]).get(timeout=wait)}
