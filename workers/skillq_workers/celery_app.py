"""The Celery application. Its queues, keys and channels are prefixed, so it can share a Redis with another one."""

import contextlib
import os
import ssl
from collections.abc import Iterable
from functools import cache
from typing import Any
from urllib.parse import quote

from celery import Celery
from celery.app.control import Control

from skillq.jobs import control
from skillq.local.stack import LocalStack
from skillq.settings import Settings
from skillq.storage.redis_config import RedisConfig
from skillq.storage.sync_transport import RedisTransport
from skillq_workers import celery_internals

_VERIFY_MODES = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}


class CancellingControl(Control):
    """Makes `revoke` also cancel the jobs in Redis. Celery only broadcasts it, which misses offline workers."""

    def revoke(self, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        cancel_jobs(self.app, [task_id] if isinstance(task_id, str) else task_id)
        return super().revoke(task_id, *args, **kwargs)


class SkillqCeleryApp(Celery):
    redis_config: RedisConfig
    broker_url: str

    # Celery prefers CELERY_BROKER_URL to an application's own setting, but that variable is for the user's own Celery.
    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(self.broker_url, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(self.broker_url, **options)


def cancel_jobs(app: Any, job_ids: Iterable[str]) -> None:
    with contextlib.closing(RedisTransport(app.redis_config)) as transport:
        transport.run(control.apply_decisions("cancel", list(job_ids), reason="revoked through Celery."))


@cache
def get_default_app() -> SkillqCeleryApp:
    """Return the application for SKILLQ_URL, or for the local stack, which is started if necessary."""
    settings = Settings.load()
    if settings.url:
        return make_app(RedisConfig.from_url(settings.url, settings.prefix))
    stack = LocalStack.for_working_directory(settings)
    stack.ensure_current()
    return make_app(stack.endpoint)


def make_app(redis_config: RedisConfig) -> SkillqCeleryApp:
    app = SkillqCeleryApp(
        "skillq",
        set_as_current=False,
        fixups=[],
        loader="app",
        backend="disabled",
        amqp=celery_internals.Amqp,
        control=f"{__name__}:CancellingControl",
    )
    app.redis_config = redis_config
    app.broker_url = _build_broker_url(redis_config)
    transport_options = {
        "global_keyprefix": redis_config.prefix,
        # Flower adds up these lists to give a queue's length. subqueues.lua fills them.
        "priority_steps": list(range(20)),
        "sep": ":",
        "ack_emulation": False,
        "socket_timeout": 10,
        "socket_connect_timeout": 2,
        "socket_keepalive": "path" not in redis_config.options,
    }
    if redis_config.sentinels:
        transport_options |= {"master_name": redis_config.master_name, "sentinel_kwargs": redis_config.sentinel_options}
    app.conf.update(
        broker_url=app.broker_url,
        broker_transport_options=transport_options,
        broker_use_ssl=_build_tls_options(redis_config) if redis_config.tls else False,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        control_exchange="skillq",
        event_exchange="skillq.events",
        event_queue_prefix="skillq.events",
        task_default_queue=celery_internals.get_queue_name("default"),
        worker_concurrency=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2,
        worker_pool="skillq_workers.celery_pool:SlotPool",
        worker_send_task_events=True,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_detect_quorum_queues=False,
        worker_log_format="%(asctime)s %(levelname)s %(message)s",
    )

    @app.task(name="skillq.run", shared=False)
    def run() -> None:
        """The only task type. Slots run a job from its record in Redis, so Celery never calls this."""
        raise TypeError("Submit jobs through skillq.Client.")

    return app


def _build_broker_url(redis_config: RedisConfig) -> str:
    """Return `redis_config` as a URL in kombu's syntax."""
    options = redis_config.options
    username = quote(options.get("username") or "", safe="")
    password = quote(options.get("password") or "", safe="")
    credentials = f"{username}:{password}@" if password else ""
    if "path" in options:
        return f"redis+socket://{credentials}{options['path']}?virtual_host={options['db']}"
    if redis_config.sentinels:
        scheme = "sentinel"
        addresses = list(redis_config.sentinels)
    else:
        scheme = "rediss" if redis_config.tls else "redis"
        addresses = [(options.get("host", "localhost"), options.get("port", 6379))]
    hosts = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in addresses]
    return ";".join(f"{scheme}://{credentials}{host}/{options['db']}" for host in hosts)


def _build_tls_options(redis_config: RedisConfig) -> dict[str, Any]:
    tls_options = {name: value for name, value in redis_config.options.items() if name.startswith("ssl_")}
    return tls_options | {"ssl_cert_reqs": _VERIFY_MODES[tls_options.get("ssl_cert_reqs", "required")]}
