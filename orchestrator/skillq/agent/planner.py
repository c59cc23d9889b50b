"""The agent's model calls: select skills, generate a skill's input, and summarize the results.

Each reply is validated. An invalid reply is sent back to the model with the reason, a limited number of times.
`prompt_context` holds the sections that every prompt contains, such as the request and the job results.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from skillq.agent import prompts
from skillq.agent.providers import Messages, ModelFunction, parse_json_object
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError, format_suggestion
from skillq.gateway.masking import ValueMasker
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.schema.violations import list_missing_paths
from skillq.text import sanitize_text

_T = TypeVar("_T")
_MAX_ATTEMPTS = 3
_MAX_ECHOED_REPLY_CHARS = 8000
_EMAIL_OR_URL = re.compile(r"[^\s@]+@[^\s@]+\.\w+|https?://\S+")
_IDENTIFIER_FIELD_NAME = re.compile(r"(?:^|[_ -])(?i:id|ids|iban|email|phone|account)$|[a-z]I[dD]s?$")


class SelectedSkill(msgspec.Struct):
    name: str
    task: str = ""
    """What this call of the skill must do."""
    read: str = ""
    """The path of a file of the skill to read. If it is set, the skill is not run."""


class SkillSelection(msgspec.Struct):
    """The model's reply to `prompts.SELECT_SKILLS_PROMPT`, which describes the fields."""

    reason: str = ""
    skills: list[SelectedSkill] = []
    answer: str = ""
    question: str = ""
    search: str = ""
    cancel: list[str] = []
    facts: list[str] = []
    preferences: list[str] = []


@dataclass
class GeneratedInput:
    """Either a valid `input`, or a `question` that the user must answer first."""

    input: dict[str, Any] | None = None
    question: str = ""
    fingerprint: str = ""
    """A hash of the input after defaults and type conversions, so equivalent inputs have the same fingerprint."""


class _MissingValuesError(ValueError):
    """The reply omits or invents values that only the user can provide."""

    def __init__(self, field_names: list[str]) -> None:
        names = ", ".join(field_names)
        super().__init__(f"Nothing that you were told gives {names}. Take it from there, or ask the user")
        self.field_names = field_names


class Planner:
    def __init__(self, model: ModelFunction, get_current_time: Callable[[], datetime]) -> None:
        self._model = model
        self._get_current_time = get_current_time

    def select_skills(self, prompt_context: dict[str, Any], candidates: Sequence[Manifest]) -> SkillSelection:
        """Ask the model which of `candidates` to use next, or for an answer, a question or another search query."""
        names = [skill.name for skill in candidates]

        def parse_reply(reply: dict[str, Any]) -> SkillSelection:
            skills = [{"name": skill} if isinstance(skill, str) else skill for skill in reply.get("skills") or ()]
            selection = msgspec.convert(_remove_nulls(reply | {"skills": skills}), SkillSelection)
            for skill in selection.skills:
                if skill.name not in names:
                    raise ValueError(f'"{skill.name:.100}" is not a candidate.{format_suggestion(skill.name, names)}')
            if len(selection.skills) > prompts.MAX_SELECTED_SKILLS:
                raise ValueError(f"Choose at most {prompts.MAX_SELECTED_SKILLS} now, and the rest later")
            if not (selection.skills or selection.answer or selection.question or selection.search):
                raise ValueError("With no skills, give an answer or a question")
            return selection

        summaries = [prompts.summarize_skill(skill) for skill in candidates]
        user_prompt = prompts.format_sections(candidates=summaries or "none", **prompt_context)
        schema = prompts.build_selection_schema(names)
        return self._request_valid_reply(prompts.SELECT_SKILLS_PROMPT, user_prompt, schema, parse_reply)

    def generate_input(
        self,
        prompt_context: dict[str, Any],
        skill: Manifest,
        instructions: str,
        task: str,
        masker: ValueMasker | None = None,
    ) -> GeneratedInput:
        """Ask the model for the input with which `skill` performs `task`.

        The result is a question if a required value is missing, or if an identifier does not come from the user, a job
        or the skill's own text. The `writeOnly` values of every reply, valid or not, are added to `masker`.
        """
        validator = SkillValidator(skill)
        input_node = validator.input_node
        source_texts = [*_iter_trusted_texts(prompt_context), json.dumps(skill.input, ensure_ascii=False), instructions]
        source_text = " ".join(source_texts).replace("\\n", " ").casefold()

        def parse_reply(reply: dict[str, Any]) -> GeneratedInput:
            if masker is not None and validator.has_secrets:
                masker.mask_write_only_fields(reply.get("input", reply), input_node)
            if question := str(reply.get("question") or ""):
                return GeneratedInput(question=question)
            is_unwrapped = "input" not in reply and reply.keys() <= input_node.fields.keys()
            job_input = reply if is_unwrapped else reply.get("input")
            if not isinstance(job_input, dict):
                raise ValueError('Give "input" as an object, or a "question"')
            input_json = to_json(job_input, "input")
            missing_fields = list_missing_paths(validator.find_violations(input_json))
            invented_fields = [
                name for name, value in _iter_identifiers(job_input) if not _contains_token(source_text, value)
            ]
            if missing_fields or invented_fields:
                raise _MissingValuesError(list(dict.fromkeys(missing_fields + invented_fields)))
            validated_input = input_node.defaults | msgspec.json.decode(validator.validate_input(input_json))
            canonical_json = msgspec.json.encode(validated_input, order="sorted")
            return GeneratedInput(input=job_input, fingerprint=hashlib.sha256(canonical_json).hexdigest()[:32])

        description = prompts.describe_skill(skill, instructions)
        user_prompt = prompts.format_sections(skill=description, **prompt_context, this_call=task)
        schema = prompts.build_input_reply_schema(skill)
        try:
            return self._request_valid_reply(prompts.GENERATE_INPUT_PROMPT, user_prompt, schema, parse_reply)
        except _MissingValuesError as error:
            return GeneratedInput(question=f"To run {skill.name}, I need: {', '.join(error.field_names)}.")

    def summarize_results(self, prompt_context: dict[str, Any]) -> str:
        """Ask the model for a final answer from the results so far, when no further skill may be run."""

        def parse_reply(reply: dict[str, Any]) -> str:
            answer = reply.get("answer")
            if not isinstance(answer, str) or not answer:
                raise ValueError('Give "answer" as text')
            return answer

        user_prompt = prompts.format_sections(**prompt_context)
        return self._request_valid_reply(prompts.SUMMARIZE_PROMPT, user_prompt, prompts.SUMMARY_SCHEMA, parse_reply)

    def _request_valid_reply(
        self, system_prompt: str, user_prompt: str, schema: dict[str, Any], parse_reply: Callable[[dict[str, Any]], _T]
    ) -> _T:
        """Call the model until `parse_reply` accepts its reply. Raise INVALID_OUTPUT after `_MAX_ATTEMPTS`."""
        now = self._get_current_time()
        time_text = f"Today is {now:%A %Y-%m-%d, %H:%M}. The user's time zone is {now.tzinfo} (UTC{now:%z})."
        messages = [
            {"role": "system", "content": f"{system_prompt}\n\n{time_text}"},
            {"role": "user", "content": user_prompt},
        ]
        has_requested_values = False
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            reply = self._call_model(messages, schema)
            try:
                return parse_reply(parse_json_object(reply))
            except _MissingValuesError as error:
                # A model that is asked repeatedly for a value invents one, so it is asked only once.
                if has_requested_values or attempt == _MAX_ATTEMPTS:
                    raise
                has_requested_values = True
                problem = str(error)
            except SkillqError as error:
                problem = error.message.removesuffix(".")
            except (ValueError, TypeError) as error:
                problem = str(error).removesuffix(".")
            reply_text = reply if isinstance(reply, str) else json.dumps(reply, default=str)
            reply_text = reply_text[:_MAX_ECHOED_REPLY_CHARS].strip() or "(nothing)"
            correction = f"That cannot be used. {problem}. Reply again, with one JSON object."
            messages.append({"role": "assistant", "content": sanitize_text(reply_text)})
            messages.append({"role": "user", "content": sanitize_text(correction)})
        raise SkillqError("INVALID_OUTPUT", f"The model gave no valid reply in {_MAX_ATTEMPTS} attempts. {problem}.")

    def _call_model(self, messages: Messages, schema: dict[str, Any]) -> Any:
        try:
            return self._model([*messages], schema)
        except SkillqError:
            raise
        except Exception as error:  # A model function that the user supplied can raise anything.
            code = "TIMEOUT" if isinstance(error, TimeoutError) else "UNAVAILABLE"
            raise SkillqError(code, f"The model raised {error!r:.300}.") from error


def _remove_nulls(value: Any) -> Any:
    """Return `value` without the object members that are null, at any depth."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_remove_nulls(item) for item in value]
    return value


def _iter_trusted_texts(prompt_context: dict[str, Any]) -> Iterator[str]:
    """Yield the texts that come from the user or from a job. The model's own tasks, facts and inputs are omitted."""
    yield prompt_context["request"]
    yield from prompt_context.get("preferences", ())
    yield from prompt_context.get("files", ())
    for turn in prompt_context.get("conversation", ()):
        yield turn["user"]
    for entry in prompt_context.get("results", ()):
        yield entry.get("result") or entry["note"]


def _contains_token(text: str, value: str) -> bool:
    """Return whether the casefolded `text` contains `value`, other than as part of a longer number or word."""
    value = value.strip().casefold()
    if not value:
        return False
    class_before = "0-9" if value[0].isdigit() else "a-z"
    class_after = "0-9" if value[-1].isdigit() else "a-z"
    return re.search(f"(?<![{class_before}]){re.escape(value)}(?![{class_after}])", text) is not None


def _iter_identifiers(value: Any, field_name: str = "") -> Iterator[tuple[str, str]]:
    """Yield (field name, text) for each id, email address and URL in `value`. A model can only copy such values."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_identifiers(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_identifiers(item, field_name)
    elif type(value) in (str, int) and (
        _IDENTIFIER_FIELD_NAME.search(field_name) or _EMAIL_OR_URL.fullmatch(str(value))
    ):
        yield field_name, re.sub(r"^https?://|/$", "", str(value))
