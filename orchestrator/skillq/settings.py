"""The connection settings of a process, from arguments and `SKILLQ_*` environment variables."""

import os
import re
from dataclasses import dataclass, field

from skillq.errors import SkillqError


@dataclass(frozen=True)
class Settings:
    url: str | None
    """SKILLQ_URL: the URL of Redis or of `skillq serve`. None selects local mode."""
    prefix: str
    """SKILLQ_PREFIX, with a trailing colon. It starts every key and channel, so that clusters can share a Redis."""
    allow_local: bool
    """SKILLQ_LOCAL: whether local mode may start. Set it to 0 in production, where a missing URL is a mistake."""
    token: str = field(default="", repr=False)
    """SKILLQ_TOKEN: the bearer token for an http or https URL."""
    search_model: str | None = None
    """SKILLQ_SEARCH_MODEL: `default`, a model on the Hugging Face hub, or a directory. None disables embeddings."""
    flower_url: str = ""
    """SKILLQ_FLOWER_URL: the target of the console's link to Flower."""

    @property
    def is_remote(self) -> bool:
        """Whether `url` is that of an HTTP server, and not of Redis."""
        return (self.url or "").lower().startswith(("http://", "https://"))

    @classmethod
    def load(cls, url: str | None = None, prefix: str | None = None, token: str | None = None) -> "Settings":
        """Read the environment. `url`, `prefix` and `token` take precedence over their variables."""
        prefix = prefix or os.environ.get("SKILLQ_PREFIX") or "skillq"
        if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", prefix):
            message = f"SKILLQ_PREFIX takes up to 64 letters, digits and the characters _.:-, got {prefix!r:.100}."
            raise SkillqError("INVALID_INPUT", message)
        return cls(
            url=(url or os.environ.get("SKILLQ_URL", "")).strip() or None,
            prefix=prefix.removesuffix(":") + ":",
            allow_local=os.environ.get("SKILLQ_LOCAL", "").strip().lower() in ("", "1", "true", "yes", "on"),
            token=(token or os.environ.get("SKILLQ_TOKEN", "")).strip(),
            flower_url=os.environ.get("SKILLQ_FLOWER_URL", "").strip().rstrip("/") or "http://127.0.0.1:5555",
            search_model=os.environ.get("SKILLQ_SEARCH_MODEL", "").strip() or None,
        )
