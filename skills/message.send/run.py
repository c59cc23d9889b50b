import json
import os
from typing import Any
from urllib.parse import urlsplit

from skillq import SkillError, current_job, web


def run(text: str, to: str | None = None, subject: str | None = None, url: str | None = None) -> dict[str, Any]:
    job = current_job()
    default_url = job.config.get("default_url")
    if not (url := url or default_url):
        raise SkillError("NO_URL", 'Give url, or set default_url under [config."message.send"] in skillq.toml.')
    headers = {"Content-Type": "application/json", "Idempotency-Key": job.id}
    # The caller may be a model, and must not be able to choose where the token goes.
    if "HOOK_TOKEN" in os.environ and urlsplit(url)[:2] == urlsplit(default_url or url)[:2]:
        headers["Authorization"] = f"Bearer {os.environ['HOOK_TOKEN'].strip()}"
    message = {key: value for key, value in {"text": text, "to": to, "subject": subject}.items() if value}
    response = web.request(url, json.dumps(message).encode(), headers)
    return {"status": response.status, "host": urlsplit(url).hostname}
