"""Store the skills that were right and wrong for a project's requests. These labels affect only its own search."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from skillq.limits import MAX_REQUEST_CHARS
from skillq.results import Record
from skillq.storage.operations import Argument, Operation, ScriptCall
from skillq.text import sanitize_text


class LabelledRequest(Record, omit_defaults=True):
    """A natural-language request, with the skills that were right and wrong for it."""

    request: str
    skills: list[str] = []
    """The skills that were right."""
    wrong: list[str] = []
    by_person: bool = False
    """True for a person's feedback, which `skillq eval` also uses as a case. False for a success of an agent."""
    note: str = ""
    job_id: str = ""


class FeedbackRevision(NamedTuple):
    """Opaque values that change whenever the catalog does, and whenever a project's feedback does."""

    catalog: bytes
    feedback: bytes


def save_feedback(project: str, labelled_requests: Iterable[LabelledRequest]) -> Operation[None]:
    """Store `labelled_requests` for `project`, after truncating their texts in place.

    A label replaces an earlier one for the same request, ignoring case and spacing. A person's label is replaced only
    by another from a person.
    """
    arguments: list[Argument] = []
    for label in labelled_requests:
        label.request = sanitize_text(label.request[:MAX_REQUEST_CHARS]).strip()
        label.note = sanitize_text(label.note[:MAX_REQUEST_CHARS]).strip()
        normalized_request = " ".join(label.request.casefold().split())
        request_hash = hashlib.sha256(normalized_request.encode()).hexdigest()[:24]
        arguments += (request_hash, msgspec.json.encode(label), int(label.by_person))
    if arguments:
        yield ScriptCall("save_feedback", [project, *arguments])


def list_feedback(project: str) -> Operation[list[LabelledRequest]]:
    """Return the labelled requests of `project`, sorted by request."""
    label_jsons = yield ScriptCall("list_feedback", [project])
    labels = [msgspec.json.decode(label_json, type=LabelledRequest) for label_json in label_jsons]
    return sorted(labels, key=lambda label: label.request)


def get_feedback_revision(project: str) -> Operation[FeedbackRevision]:
    catalog_revision, feedback_revision = yield ScriptCall("get_feedback_revision", [project])
    return FeedbackRevision(catalog=catalog_revision, feedback=feedback_revision)
