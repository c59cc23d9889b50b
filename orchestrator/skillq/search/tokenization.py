"""Extract the searchable text of a skill, and convert text to terms. A term is the CRC-32 of a word stem."""

import re
import threading
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import Stemmer

from skillq.catalog.manifest import Manifest
from skillq.text import sanitize_text

MAX_QUERY_CHARS = 4000
_MAX_FIELD_CHARS = 8000
_MAX_EXAMPLES = 50
_MAX_QUERY_PARTS = 12
_FIELD_WEIGHTS = {"name": 1.5, "description": 1.0, "examples": 1.0, "parameters": 0.5}

_CJK_CHARACTERS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[^\W\d_{_CJK_CHARACTERS}]+\d*|\d+")
_CJK_SEQUENCE = re.compile(f"[{_CJK_CHARACTERS}]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_SENTENCE_END = r"(?<=[.?!;])\s+|[\n\u3002\uff1f\uff01\uff1b]+"
_QUERY_PART_SEPARATOR = re.compile(
    rf"{_SENTENCE_END}|,? (?:and then|and also|as well as) |, (?:and|then) |\uff0c?(?:然后|并且|另外)"
)
_EXCLUSION_CLAUSE = re.compile(
    r"(?i)(?:\bnot (?:meant |intended |suitable |(?:to )?be used )?for\b|\b(?:do not|don't|never) (?:use|trigger)\b"
    r"|不适[用合]|不用于|不要用)"
    # The clause extends to the end of the sentence, and includes a list that the sentence introduces.
    r"(?:e\.g\.|i\.e\.|[^\n\u3002.?!]|[.?!](?=\S))*(?:(?<=[:\uff1a])(?:\s*\n[ \t]*(?:[-*]|\d+\.) [^\n]*)+)?"
)
_STOP_WORD_TEXT = """
a about after all also am an and any are as at be been but by can could did do does for from had has have how i if in
into is it its just like me my need of on or our please s so some than that the their them then there these they this
to too us use using want was we were what when where which who will with would you your"""
_STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())

_thread_state = threading.local()  # A stemmer is not thread-safe.


def get_description_text(skill: Manifest) -> str:
    """Return the description without clauses such as "Not for ...", whose words must not match a query."""
    return _EXCLUSION_CLAUSE.sub(" ", skill.description[:_MAX_FIELD_CHARS])


def get_example_queries(skill: Manifest) -> list[str]:
    queries = (example if isinstance(example, str) else example.query for example in skill.examples[:_MAX_EXAMPLES])
    return [query[:MAX_QUERY_CHARS] for query in queries if query]


def get_name_text(skill: Manifest) -> str:
    """Return the name, aliases and tags of `skill` as separate words."""
    names = " ".join([skill.name, *skill.aliases, *skill.tags])[:_MAX_FIELD_CHARS]
    return re.sub(r"[._-]+", " ", _CAMEL_CASE_BOUNDARY.sub(" ", names))


def weigh_skill_terms(skill: Manifest) -> dict[int, float]:
    """Return the frequency of each term of `skill`, weighted by the field in which it occurs."""
    texts_by_field = {
        "name": get_name_text(skill),
        "description": get_description_text(skill),
        "examples": "\n".join(get_example_queries(skill)),
    }
    if skill.kind not in ("script", "instructions"):  # All skills of those kinds have the same input schema.
        texts_by_field["parameters"] = " ".join(_iter_schema_texts(skill.input))[:_MAX_FIELD_CHARS]
    weights: dict[int, float] = {}
    for field, text in texts_by_field.items():
        for term, count in count_terms(text).items():
            weights[term] = weights.get(term, 0) + _FIELD_WEIGHTS[field] * count
    return weights


def split_words(text: str) -> list[str]:
    """Return the casefolded words of `text`, without stop words and CJK characters."""
    return [word for word in _WORD.findall(_normalize_text(text)) if word not in _STOP_WORDS]


def count_terms(text: str) -> Counter[int]:
    """Count the terms of `text`. CJK text has no spaces, so each character and each adjacent pair is a term."""
    if not hasattr(_thread_state, "stemmer"):
        _thread_state.stemmer = Stemmer.Stemmer("english")
    tokens = _thread_state.stemmer.stemWords(split_words(text))
    if not text.isascii():
        for sequence in _CJK_SEQUENCE.findall(_normalize_text(text)):
            tokens += [*sequence, *map(str.__add__, sequence, sequence[1:])]
    return Counter(map(zlib.crc32, map(str.encode, tokens)))


def split_query(query: str) -> list[str]:
    """Return the whole `query`, followed by its sentences and clauses if it has several, since each may be a task."""
    query = sanitize_text(query[:MAX_QUERY_CHARS])
    parts = [part for part in _QUERY_PART_SEPARATOR.split(query) if part and len(part.strip()) > 3]
    return [query, *parts[:_MAX_QUERY_PARTS]] if len(parts) > 1 else [query]


def _normalize_text(text: str) -> str:
    return _CAMEL_CASE_BOUNDARY.sub(" ", unicodedata.normalize("NFKC", text)).casefold()


def _iter_schema_texts(schema: Any) -> Iterator[str]:
    """Yield the field names, descriptions and enum strings of `schema`, at any depth."""
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        items = value if isinstance(value, list) else [value]
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            for name, subschema in value.items():
                yield name
                yield from _iter_schema_texts(subschema)
        elif keyword in ("description", "enum"):
            yield from (item for item in items if isinstance(item, str))
        elif keyword in ("items", "anyOf", "oneOf", "allOf"):
            for subschema in items:
                yield from _iter_schema_texts(subschema)
