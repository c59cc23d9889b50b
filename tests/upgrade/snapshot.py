"""Restore the data that generate_snapshot.py saved, as if the release had stopped a moment ago."""

import json
import lzma
import re
import time
from datetime import datetime, timedelta
from pathlib import Path

import redis

from tests.harness import write_files

SECONDS_PER_DAY = 86400


def shift_timestamps(text, saved_time, offset_s):
    """Add `offset_s` to each timestamp from a day before `saved_time` to 400 days after it.

    Leases, schedules, token expiry and retention all compare stored times with Redis's clock.
    """

    def is_timestamp(seconds):
        return -SECONDS_PER_DAY < seconds - saved_time < 400 * SECONDS_PER_DAY

    def shift_number(match):
        return f"{int(match[1]) + offset_s}{match[2]}" if is_timestamp(int(match[1])) else match[0]

    def shift_iso(match):
        value = datetime.fromisoformat(f"{match[0]}Z")
        return (
            f"{value + timedelta(seconds=offset_s):%Y-%m-%dT%H:%M:%S}" if is_timestamp(value.timestamp()) else match[0]
        )

    text = re.sub(r"(?<![\w.])(\d{10})(\d{6}|\d{3}|)\b", shift_number, text)  # Microseconds, milliseconds or seconds.
    text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", shift_iso, text)
    return re.sub(r"(:usage:\w+:)(\d+)", lambda match: f"{match[1]}{int(match[2]) + offset_s // SECONDS_PER_DAY}", text)


def encode_strings(value):
    """The snapshot holds bytes as Latin-1 text."""
    return value.encode("latin-1") if isinstance(value, str) else [encode_strings(item) for item in value]


def restore_snapshot(redis_url, project_directory):
    """Write the snapshot's keys to Redis and its files to `project_directory`. Return the snapshot."""
    text = lzma.decompress(Path(__file__).with_name("snapshot.json.xz").read_bytes()).decode()
    saved_time = json.loads(text)["time"]
    text = shift_timestamps(text, saved_time, int(time.time()) - saved_time)
    snapshot = json.loads(text.replace("<PROJECT>", str(project_directory.resolve())))
    write_files(project_directory, {name: encode_strings(content) for name, content in snapshot["files"].items()})
    with redis.Redis.from_url(redis_url, protocol=2) as connection, connection.pipeline() as pipeline:
        for key, key_type, ttl_ms, stored_value in snapshot["keys"]:
            value = encode_strings(stored_value)
            match key_type:
                case "string":
                    pipeline.set(key, value)
                case "hash":
                    pipeline.hset(key, mapping=dict(value))
                case "list":
                    pipeline.rpush(key, *value)
                case "set":
                    pipeline.sadd(key, *value)
                case "zset":
                    pipeline.zadd(key, dict(value))
                case _:
                    for entry_id, fields in value:
                        pipeline.xadd(key, dict(fields), id=entry_id)
            if ttl_ms > 0:
                pipeline.pexpire(key, ttl_ms)
        pipeline.execute()
    return snapshot
