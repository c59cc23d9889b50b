"""The agent's stored state: conversations and user preferences.

Both are stored as notes, which are expiring JSON values of the caller's project. Neither is sent to a skill.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from skillq.client.sync_client import Client
from skillq.errors import SkillqError
from skillq.results import Record

_MAX_TURNS = 12
_MAX_FACTS = 30
_MAX_JOBS = 15
_MAX_FILE_NAMES = 100
_MAX_PREFERENCES = 50
_MAX_TEXT_CHARS = 1000
_MAX_LINE_CHARS = 300
_MAX_OPEN_REQUEST_CHARS = 20_000
_PREFERENCES_TTL_S = 400 * 86400


class AgentJob(Record):
    """A job that the agent submitted."""

    job_id: str
    skill: str
    input: Any
    """The input, with `writeOnly` values masked."""
    status: str
    fingerprint: str = ""
    """A hash of the validated input, which identifies repeated calls."""


class Conversation(msgspec.Struct):
    """A conversation's recent history. A request is open until it is answered, which can take several turns."""

    turns: list[dict[str, str]] = []
    """Each has the user's message as `user` and the agent's reply as `you`."""
    facts: list[str] = []
    """Statements that the model asked to have in later prompts."""
    calls: list[AgentJob] = []
    """The submitted jobs. Their results are not copied here."""
    open_from: int | None = None
    """The index in `calls` of the open request's first job. None if no request is open."""
    open_turns: int = 0
    """The number of trailing `turns` that belong to the open request."""
    files: list[str] = []
    """The names of the open request's input files."""

    @classmethod
    def load_from_note(cls, client: Client, key: str, ttl_s: int) -> "Conversation":
        """Return the conversation in the note `key`, or an empty one, and extend the note's expiry to `ttl_s`."""
        return msgspec.convert(client.run_operation(client.service.read_note(key, ttl_s)) or {}, cls)

    def save_to_note(self, client: Client, key: str, ttl_s: int) -> None:
        """Store the latest turns, facts and jobs in the note `key` for `ttl_s` seconds, with long values truncated."""
        turns = [
            {speaker: _truncate_middle(text, _MAX_TEXT_CHARS) for speaker, text in turn.items()}
            for turn in self.turns[-_MAX_TURNS:]
        ]
        open_turns = min(self.open_turns, len(turns))
        if open_turns:  # The open request still has to be carried out, so more of its text is kept.
            turns[-open_turns]["user"] = _truncate_middle(self.turns[-open_turns]["user"], _MAX_OPEN_REQUEST_CHARS)
        jobs = [msgspec.structs.replace(job, input=_truncate_input(job.input)) for job in self.calls[-_MAX_JOBS:]]
        dropped_job_count = len(self.calls) - len(jobs)
        truncated = Conversation(
            turns=turns,
            facts=[fact[:_MAX_LINE_CHARS] for fact in dict.fromkeys(self.facts)][-_MAX_FACTS:],
            calls=jobs,
            open_from=None if self.open_from is None else max(self.open_from - dropped_job_count, 0),
            open_turns=open_turns,
            files=self.files[:_MAX_FILE_NAMES],
        )
        client.run_operation(client.service.write_note(key, msgspec.to_builtins(truncated), ttl_s))


class Preferences:
    """One user's standing instructions, in that user's own words. They expire 400 days after their last use."""

    def __init__(self, client: Client, user: str) -> None:
        self._client = client
        self._key = f"preferences {user}"

    def list(self) -> list[str]:
        """Return the preferences, oldest first."""
        return [*(self._client.run_operation(self._client.service.read_note(self._key, _PREFERENCES_TTL_S)) or ())]

    def add(self, text: str) -> None:
        """Append `text`, unless it is already stored. Only the latest 50 preferences are kept."""
        texts = [*dict.fromkeys([*self.list(), text[:_MAX_LINE_CHARS]])]
        self._save_texts(texts[-_MAX_PREFERENCES:])

    def delete(self, number: int | None = None) -> None:
        """Delete the preference `number`, counting from 1, or all preferences if it is None."""
        if number is None:
            self._save_texts([])
            return
        texts = self.list()
        if not 1 <= number <= len(texts):
            raise SkillqError("INVALID_INPUT", f"There is no preference {number}. This user has {len(texts)}.")
        del texts[number - 1]
        self._save_texts(texts)

    def _save_texts(self, texts: Sequence[str]) -> None:
        self._client.run_operation(self._client.service.write_note(self._key, texts or None, _PREFERENCES_TTL_S))


def _truncate_middle(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else f"{text[: max_chars // 2]} […] {text[-max_chars // 2 :]}"


def _truncate_input(job_input: Any) -> Any:
    """Return `job_input` if it is small, and else the start of its JSON text."""
    input_json = msgspec.json.encode(job_input)
    if len(input_json) <= 4 * _MAX_TEXT_CHARS:
        return job_input
    return input_json[:_MAX_TEXT_CHARS].decode(errors="ignore")  # The slice can end inside a character.
