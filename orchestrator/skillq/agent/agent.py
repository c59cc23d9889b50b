"""The public `Agent`, and the loop that handles one request.

Each round asks the model to select skills from the search results, generates their inputs, runs them as jobs and shows
the model the results. The loop ends with an answer or a question, or after `max_rounds`.
"""

import concurrent.futures
import contextlib
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

import msgspec

from skillq.agent import prompts, providers
from skillq.agent.job_tracker import Approver, JobTracker
from skillq.agent.memory import AgentJob, Conversation, Preferences
from skillq.agent.planner import GeneratedInput, Planner, SelectedSkill, SkillSelection
from skillq.agent.trace_recorder import TraceRecorder
from skillq.catalog.manifest import Manifest
from skillq.client.sync_client import Client
from skillq.errors import SkillqError
from skillq.gateway.cron import normalize_timezone
from skillq.gateway.submit_options import Files
from skillq.results import JobError, JobInfo, Record, SearchResults
from skillq.text import decode_utf8, sanitize_text

AnswerStatus = Literal["answered", "question", "approval", "unfinished", "no_model", "error"]

MAX_CANDIDATES = 20
_MAX_REQUEST_CHARS = 100_000
_MAX_IDLE_ROUNDS = 2
"""An idle round finds no new candidate, reads nothing new and submits no new job."""
_MAX_CONVERSATIONS_WITH_FILES = 32
_SENTENCE = re.compile(r"(?:[^\n.?!\u3002]|[.?!](?=\S))+")


class Answer(Record):
    """The outcome of one `Agent.ask` call."""

    status: AnswerStatus
    text: str
    """The answer, a question for the user, or the reason why there is no answer yet."""
    conversation: str
    """The id to pass to `ask` to continue this conversation."""
    jobs: list[AgentJob] = []
    """The jobs that the answer is based on."""
    approvals: list[JobInfo] = []
    """The jobs that await approval."""
    candidates: list[str] = []
    """The names of the skills that the latest search offered to the model."""
    rounds: int = 0
    error: JobError | None = None
    trace: str = ""
    """The id to pass to `skillq jobs trace`."""


@dataclass
class Agent:
    """Carries out natural-language requests by having a model select and call skills.

    An agent is thread-safe, but each conversation supports only one `ask` call at a time.
    """

    model: str | Callable[..., Any] | None = None
    """`openai:NAME`, `anthropic:NAME` or a function. The default is SKILLQ_MODEL."""
    client: Client = field(default_factory=Client)
    tags: Sequence[str] = ()
    """If not empty, only skills with one of these tags are candidates."""
    domains: Sequence[str] = ()
    """If not empty, only skills in one of these domains are candidates."""
    candidates: int = MAX_CANDIDATES
    """The maximum number of skills that the model chooses from."""
    max_rounds: int = 5
    """The maximum number of skill selections for one request."""
    timezone: str | None = None
    """The time zone of the current time in the prompt. The default is this machine's."""
    budget: int = 12_000
    """The maximum number of characters of job results in a prompt."""
    wait_s: float = 300
    """How long to wait for the jobs of one round."""
    memory_s: int = 3600
    """How long a conversation is stored after its last turn."""
    approve: Approver | None = None
    """Called with the `JobInfo` and input of a job that awaits approval. Return True, False or None (undecided)."""

    def __post_init__(self) -> None:
        if not 1 <= self.candidates <= MAX_CANDIDATES:
            raise SkillqError("INVALID_INPUT", f"candidates must be from 1 to {MAX_CANDIDATES}, got {self.candidates}.")
        for name, value in (("max_rounds", self.max_rounds), ("memory_s", self.memory_s)):
            if value < 1:
                raise SkillqError("INVALID_INPUT", f"{name} must be at least 1, got {value}.")
        zone = ZoneInfo(normalize_timezone(self.timezone)) if self.timezone else None
        model = self.model or os.environ.get("SKILLQ_MODEL")
        self._model_function = providers.resolve_model(model) if model else None
        self.planner: Planner | None = None
        """None if no model is configured."""
        if self._model_function:
            self.planner = Planner(self._model_function, lambda: datetime.now().astimezone(zone))
        self.pending_files: dict[str, Files] = {}
        """The input files of unanswered requests, by conversation key. Only their names are stored in Redis."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Close the SDK's connections, if this agent created them from a model name."""
        if not callable(self.model) and isinstance(self._model_function, providers.Provider):
            self._model_function.close()

    def preferences(self, user: str) -> Preferences:
        """Return the stored preferences of `user`, to list, add to or delete."""
        return Preferences(self.client, user)

    def ask(
        self,
        request: str,
        *,
        conversation: str | None = None,
        user: str | None = None,
        files: Files | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Answer:
        """Carry out `request`, and return the answer. A failure is an answer with the status `error`.

        Pass an earlier answer's `conversation` to continue it. With `user`, that user's preferences are stored and
        applied, and conversation ids are private to that user. `files` and `context` are sent with every job.
        Only an exception from the `approve` callback is raised.
        """
        turn = _Turn(self, request, conversation or str(uuid.uuid4()), user, files or {}, context)
        try:
            turn.run()
        except SkillqError as error:
            turn.finish_answer("error", error.message)
            turn.answer.error = JobError.from_exception(error)
        finally:
            # The answer is valid even if the conversation or the trace cannot be stored.
            with contextlib.suppress(SkillqError):
                turn.save_conversation()
            with contextlib.suppress(SkillqError):
                turn.save_trace()
        return turn.answer


class _Turn:
    """The state of one `Agent.ask` call."""

    def __init__(
        self,
        agent: Agent,
        request: str,
        conversation_id: str,
        user: str | None,
        files: Files,
        context: Mapping[str, Any] | None,
    ) -> None:
        self._agent = agent
        self._client = agent.client
        self._request = sanitize_text(request)
        self._conversation_key = f"conversation {user!a} {conversation_id}"
        self._conversation: Conversation | None = None
        self._preferences = Preferences(agent.client, user) if user else None
        self._preference_texts: list[str] = []
        self._files = {**agent.pending_files.pop(self._conversation_key, {}), **files}
        self._recorder = TraceRecorder(self._request)
        self._tracker = JobTracker(agent.client, self._files, context, agent.approve, self._recorder)
        self.answer = Answer(status="error", text="", conversation=conversation_id, trace=self._recorder.trace_id)

    def run(self) -> Answer:
        """Handle the request, and return `self.answer`."""
        if not self._request.strip() or len(self._request) > _MAX_REQUEST_CHARS:
            message = (
                f"request must have 1 to {_MAX_REQUEST_CHARS:,} characters and must not be blank, "
                f"got {len(self._request):,} characters. Send long text as a file."
            )
            raise SkillqError("INVALID_INPUT", message)
        self._recorder.add_event("request", self._request, conversation=self.answer.conversation, files=[*self._files])
        if self._agent.planner is None:
            self._find_candidates(self._request)
            return self.finish_answer("no_model", providers.NO_MODEL_MESSAGE)

        conversation = self._load_conversation()
        missing_files = [name for name in conversation.files if name not in self._files]
        if missing_files and not self._tracker.current_jobs:
            return self.finish_answer("question", f"Send {', '.join(missing_files)} again, with that reply.")

        # A reply to a question is a poor search query by itself, so the user's earlier messages are searched too.
        earlier_text = " ".join(turn["user"] for turn in conversation.turns[-max(conversation.open_turns, 1) :])
        queries = [earlier_text, self._request] if earlier_text else [self._request]
        candidates = self._find_candidates(*queries)
        if conversation.open_turns:
            self._recorder.request = f"{earlier_text} {self._request}"
        return self._run_rounds(self._agent.planner, conversation, candidates)

    def finish_answer(self, status: AnswerStatus, text: str) -> Answer:
        """Set the answer's `status` and `text`, attach the jobs, and return it."""
        self.answer.status = status
        self.answer.text = text
        self.answer.jobs = self._tracker.jobs
        self.answer.approvals = self._tracker.pending_approvals
        return self.answer

    def save_conversation(self) -> None:
        """Append this turn to the conversation and store it, unless the turn ended before loading it."""
        conversation = self._conversation
        if conversation is None:
            return
        conversation.turns.append({"user": self._request, "you": self.answer.text})
        conversation.calls = self._tracker.jobs
        if self._tracker.list_unfinished_jobs() or self.answer.status in ("question", "error"):
            conversation.open_from = self._tracker.first_current_index
            conversation.open_turns += 1
            conversation.files = [*self._files]
            self._retain_files()
        else:
            conversation.open_from = None
            conversation.open_turns = 0
            conversation.files = []
        conversation.save_to_note(self._client, self._conversation_key, self._agent.memory_s)

    def save_trace(self) -> None:
        answer = self.answer
        self._recorder.add_event("answer", answer.text, status=answer.status, rounds=answer.rounds)
        self._recorder.save_trace(self._client, answer.status == "answered", self._tracker.current_jobs)

    def _run_rounds(self, planner: Planner, conversation: Conversation, candidates: dict[str, Manifest]) -> Answer:
        tracker = self._tracker
        idle_rounds = 0
        while self.answer.rounds < self._agent.max_rounds and idle_rounds < _MAX_IDLE_ROUNDS:
            self.answer.rounds += 1
            selection = planner.select_skills(self._build_prompt_context(conversation), list(candidates.values()))
            self._record_selection(selection)
            conversation.facts += selection.facts
            self._store_preferences(selection.preferences)
            tracker.cancel_jobs(selection.cancel)

            if not selection.skills and (selection.question or selection.answer):
                tracker.wait_for_jobs(timeout_s=0)
                if answer := self._finish_if_jobs_are_pending():
                    return answer
                if selection.question:
                    return self.finish_answer("question", selection.question)
                return self.finish_answer("answered", selection.answer)

            if not selection.skills:
                previous_candidates = candidates
                candidates = self._find_candidates(self._request, selection.search)
                if candidates.keys() == previous_candidates.keys():
                    idle_rounds += 1
                continue

            first_new_index = len(tracker.jobs)
            made_progress, questions = self._use_skills(planner, conversation, selection.skills, candidates)
            if len(tracker.jobs) > first_new_index:
                self._recorder.rounds_since_submit = 0
            tracker.wait_for_jobs(self._agent.wait_s)
            if questions:
                return self.finish_answer("question", " ".join(questions))
            if answer := self._finish_if_jobs_are_pending():
                return answer
            if tracker.detect_repeated_failure(first_new_index):
                break
            if not made_progress:
                idle_rounds += 1
        return self.finish_answer("unfinished", planner.summarize_results(self._build_prompt_context(conversation)))

    def _retain_files(self) -> None:
        """Keep this request's files in the agent for the next turn, and evict those of the oldest conversations."""
        if not self._files:
            return
        pending_files = self._agent.pending_files  # Modified in place, because other threads use it too.
        pending_files[self._conversation_key] = self._files
        for oldest_key in list(pending_files)[:-_MAX_CONVERSATIONS_WITH_FILES]:
            pending_files.pop(oldest_key, None)

    def _record_selection(self, selection: SkillSelection) -> None:
        self._recorder.rounds_since_submit += 1
        names = ", ".join(skill.name for skill in selection.skills)
        subject = names or ("another search" if selection.search else "no skill")
        summary = f"The model chose {subject}. {selection.reason}".strip()
        self._recorder.add_event("choice", summary, **msgspec.to_builtins(selection))

    def _load_conversation(self) -> Conversation:
        """Load the conversation, the current status of its jobs, and the user's preferences."""
        conversation = Conversation.load_from_note(self._client, self._conversation_key, self._agent.memory_s)
        self._tracker.restore_jobs(conversation.calls, conversation.open_from)
        if self._preferences:
            self._preference_texts = self._preferences.list()
        self._conversation = conversation
        return conversation

    def _find_candidates(self, *queries: str) -> dict[str, Manifest]:
        """Search for each of `queries`, and return the candidates by name. The last query gets at least half."""
        limit = self._agent.candidates
        hit_lists = [self._search_skills(query, limit) for query in queries]
        last_names = [hit.name for hit in hit_lists[-1]]
        earlier_names = [hit.name for hits in hit_lists[:-1] for hit in hits]
        names = [*last_names[: (limit + 1) // 2], *earlier_names, *last_names]
        # If the whole catalog fits, the model sees all of it, so that no skill is missed for lack of a matching word.
        catalog_hits = self._search_skills("", limit + 1)
        if len(catalog_hits) <= limit:
            names += [hit.name for hit in catalog_hits]
        names = list(dict.fromkeys(names))[:limit]
        self.answer.candidates = names

        scores = {hit.name: hit.score for hits in hit_lists for hit in hits}
        best_scores = ", ".join(f"{name} {scores.get(name, 0):.2f}" for name in names[:3])
        self._recorder.add_event(
            "search",
            f"{len(names)} candidates. {best_scores}".strip(),
            queries=[*queries],
            candidates=[{"name": name, "score": scores.get(name, 0)} for name in names],
        )
        return {name: self._client.skill(name) for name in names}

    def _search_skills(self, query: str, limit: int) -> SearchResults:
        return self._client.search(query, limit, tags=self._agent.tags, domains=self._agent.domains)

    def _build_prompt_context(self, conversation: Conversation) -> dict[str, Any]:
        """Return the sections that every prompt contains."""
        return {
            "preferences": self._preference_texts,
            "facts": conversation.facts,
            "conversation": conversation.turns,
            "request": self._request,
            "files": [*self._files],
            "results": self._tracker.format_results(self._agent.budget),
        }

    def _store_preferences(self, quotations: list[str]) -> None:
        """Store each sentence of the request that contains one of the model's `quotations`.

        Only the user's own whole sentences are stored, so that a job result cannot inject a preference and a partial
        quotation cannot drop a "never".
        """
        if not self._preferences or not quotations:
            return
        phrases = [quotation.strip(" .").casefold() for quotation in quotations]
        for sentence in _SENTENCE.findall(self._request):
            if any(phrase and phrase in sentence.casefold() for phrase in phrases):
                self._preferences.add(sentence.strip())

    def _use_skills(
        self,
        planner: Planner,
        conversation: Conversation,
        selected_skills: list[SelectedSkill],
        candidates: dict[str, Manifest],
    ) -> tuple[bool, list[str]]:
        """Read or submit each of `selected_skills`.

        Return whether anything new was read or submitted, and the questions that the user must answer first.
        """
        prompt_context = self._build_prompt_context(conversation)
        to_read = [skill for skill in selected_skills if skill.read or candidates[skill.name].kind == "instructions"]
        to_run = [skill for skill in selected_skills if skill not in to_read]

        def generate_input(skill: SelectedSkill) -> GeneratedInput:
            instructions = self._client.instructions(skill.name)
            manifest = candidates[skill.name]
            return planner.generate_input(prompt_context, manifest, instructions, skill.task, self._recorder.masker)

        with concurrent.futures.ThreadPoolExecutor() as executor:
            generated_inputs = list(executor.map(generate_input, to_run))
        made_progress = False
        for skill in to_read:
            made_progress |= self._tracker.add_note(skill.name, self._read_skill_text(skill))
        for skill, generated in zip(to_run, generated_inputs, strict=True):
            if generated.input is not None:
                made_progress |= self._tracker.submit_job(
                    candidates[skill.name], generated.input, generated.fingerprint
                )
        questions = [generated.question for generated in generated_inputs if generated.question]
        return made_progress, list(dict.fromkeys(questions))

    def _read_skill_text(self, skill: SelectedSkill) -> str:
        """Return the file `skill.read`, or else the skill's instructions and file names, as text for the model."""
        if not skill.read:
            file_names = ", ".join(self._client.resources(skill.name)[:50])
            instructions = prompts.truncate_instructions(self._client.instructions(skill.name))
            return f"Its instructions, for you to follow:\n{instructions}\nIts files: {file_names}"
        try:
            content = self._client.read_resource(skill.name, skill.read)
        except SkillqError as error:
            return str(error)
        return f"{skill.read}:\n{prompts.truncate_instructions(decode_utf8(content))}"

    def _finish_if_jobs_are_pending(self) -> Answer | None:
        """Return an `approval` or `unfinished` answer if a job of this request has not finished, and else None."""
        if approvals := self._tracker.pending_approvals:
            questions = [job.question or f"{job.skill} needs approval." for job in approvals]
            return self.finish_answer("approval", " ".join(questions))
        if unfinished_jobs := self._tracker.list_unfinished_jobs():
            names = ", ".join(job.skill for job in unfinished_jobs)
            return self.finish_answer("unfinished", f"{names} has not ended yet. Ask again in this conversation later.")
        return None
