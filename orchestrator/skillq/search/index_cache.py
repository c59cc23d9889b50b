"""Keep a process's search indexes current with the catalog and with each project's feedback.

Tokenized skills and embeddings are also cached in Redis, so that other processes need not compute them again.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np

from skillq.catalog import catalog_queries, overrides
from skillq.search import embeddings, feedback
from skillq.search.embeddings import Embedder, Vectors
from skillq.search.feedback import FeedbackRevision, LabelledRequest
from skillq.search.index import Corpus, SearchIndex
from skillq.search.project_index import ProjectSearchIndex
from skillq.storage.keys import SEARCH_CACHE_KEY, VECTORS_PREFIX
from skillq.storage.operations import Argument, HashRead, Operation, RunInThread, ScriptCall

_CORPUS_FIELD = "corpus-1"  # Change the number whenever tokenization would give a skill other terms.
_BATCH_SIZE = 500
_MAX_PROJECTS = 32


class IndexCache:
    """Holds the index of the catalog, which all projects share, and the indexes of recently active projects."""

    def __init__(self, model: str | None) -> None:
        """`model` is the value of SKILLQ_SEARCH_MODEL."""
        self._model = model
        # The revision and its index are one attribute, so that concurrent operations replace them together.
        self._catalog_entry: tuple[bytes | None, SearchIndex] = (None, SearchIndex(Corpus()))
        self._vector_cache = _VectorCache()
        self._project_entries: dict[str, _ProjectIndexEntry] = {}
        """Least recently used first."""

    def get_index(self, project: str) -> Operation[SearchIndex]:
        """Return the current index for `project`. A project without feedback or tunings gets the shared index."""
        revision = yield from feedback.get_feedback_revision(project)
        shared_index = yield from self._get_shared_index(revision.catalog)
        entry = self._project_entries.pop(project, None) or _ProjectIndexEntry()
        if entry.revision != revision:
            yield from entry.rebuild_index(project, shared_index)
            entry.revision = revision
        self._project_entries = dict([*self._project_entries.items(), (project, entry)][-_MAX_PROJECTS:])
        return entry.index or shared_index

    def _get_shared_index(self, catalog_revision: bytes) -> Operation[SearchIndex]:
        if catalog_revision != self._catalog_entry[0]:
            digests_by_hash = yield from catalog_queries.list_manifest_hashes()
            corpus = yield from self._update_corpus(digests_by_hash)
            embedder = None
            vectors = None
            if self._model:
                embedder = yield RunInThread(functools.partial(embeddings.load_embedder, self._model))
                if corpus.rows:
                    vectors = yield from self._get_skill_vectors(embedder, corpus, digests_by_hash)
            index = yield RunInThread(functools.partial(SearchIndex, corpus, embedder, vectors))
            self._catalog_entry = (catalog_revision, index)
        return self._catalog_entry[1]

    def _update_corpus(self, digests_by_hash: dict[str, str]) -> Operation[Corpus]:
        """Return a corpus of exactly the manifests in `digests_by_hash`, tokenizing only those that are not cached."""
        corpus = self._catalog_entry[1].corpus
        if not corpus.rows and (packed_corpus := (yield HashRead(SEARCH_CACHE_KEY, _CORPUS_FIELD))):
            with contextlib.suppress(ValueError):
                corpus = msgspec.msgpack.decode(packed_corpus, type=Corpus)
        corpus = corpus.select_skills(set(digests_by_hash))
        new_hashes = sorted(digests_by_hash.keys() - {row.manifest_hash for row in corpus.rows})
        for start in range(0, len(new_hashes), _BATCH_SIZE):
            batch = new_hashes[start : start + _BATCH_SIZE]
            skills_by_hash = yield from catalog_queries.get_manifests_by_hash(batch, digests_by_hash)
            yield RunInThread(functools.partial(corpus.add_skills, skills_by_hash))
        if new_hashes:
            yield from _save_search_cache(SEARCH_CACHE_KEY, {_CORPUS_FIELD: msgspec.msgpack.encode(corpus)})
        return corpus

    def _get_skill_vectors(
        self, embedder: Embedder, corpus: Corpus, digests_by_hash: dict[str, str]
    ) -> Operation[Vectors]:
        def embed_batch(manifest_hashes: list[str]) -> Operation[Vectors]:
            skills_by_hash = yield from catalog_queries.get_manifests_by_hash(manifest_hashes, digests_by_hash)
            vectors: Vectors = yield RunInThread(functools.partial(embedder.embed_skills, [*skills_by_hash.values()]))
            return vectors

        manifest_hashes = [row.manifest_hash for row in corpus.rows]
        return self._vector_cache.get_vectors(VECTORS_PREFIX + embedder.id, manifest_hashes, embed_batch)


class _ProjectIndexEntry:
    def __init__(self) -> None:
        self.revision: FeedbackRevision | None = None
        self.index: SearchIndex | None = None
        """None if the project has no feedback and no tunings."""
        self._vector_cache = _VectorCache()

    def rebuild_index(self, project: str, shared_index: SearchIndex) -> Operation[None]:
        labels = yield from feedback.list_feedback(project)
        for name, tuning in (yield from overrides.list_tunings(project)).items():
            skill_overrides = tuning.get_overrides("")
            texts = (*skill_overrides.examples, skill_overrides.description)
            labels += [LabelledRequest(request=text, skills=[name]) for text in texts if text]
        if not labels:
            self.index = None
            return
        vectors_by_request = {}
        if shared_index.embedder:
            vectors_by_request = yield from self._get_request_vectors(project, shared_index.embedder, labels)
        self.index = yield RunInThread(functools.partial(ProjectSearchIndex, shared_index, labels, vectors_by_request))

    def _get_request_vectors(
        self, project: str, embedder: Embedder, labels: Sequence[LabelledRequest]
    ) -> Operation[dict[str, Vectors]]:
        requests_by_hash = {hashlib.sha256(label.request.encode()).hexdigest()[:20]: label.request for label in labels}

        def embed_batch(request_hashes: list[str]) -> Operation[Vectors]:
            requests = [requests_by_hash[request_hash] for request_hash in request_hashes]
            vectors: Vectors = yield RunInThread(functools.partial(embedder.embed_texts, requests))
            return vectors

        key = f"{VECTORS_PREFIX}{embedder.id}:{project}"
        vectors = yield from self._vector_cache.get_vectors(key, [*requests_by_hash], embed_batch)
        return dict(zip(requests_by_hash.values(), vectors, strict=True))


class _VectorCache:
    """Caches embeddings as float16 bytes, in this process and in a Redis hash."""

    def __init__(self) -> None:
        self._packed_vectors: dict[str, bytes] = {}

    def get_vectors(
        self, key: str, fields: list[str], embed_batch: Callable[[list[str]], Operation[Vectors]]
    ) -> Operation[Vectors]:
        """Return a vector for each of `fields`: from this process, from the hash `key`, or else from `embed_batch`.

        The cached vectors of all other fields are dropped.
        """
        packed_vectors = {field: self._packed_vectors.get(field) for field in fields}
        if uncached_fields := [field for field, packed in packed_vectors.items() if packed is None]:
            packed_vectors |= zip(uncached_fields, (yield HashRead(key, uncached_fields)), strict=True)
        new_fields = [field for field, packed in packed_vectors.items() if packed is None]
        for start in range(0, len(new_fields), _BATCH_SIZE):
            batch = new_fields[start : start + _BATCH_SIZE]
            vectors = (yield from embed_batch(batch)).astype("<f2")
            new_vectors = dict(zip(batch, map(bytes, vectors), strict=True))
            packed_vectors |= new_vectors
            yield from _save_search_cache(key, new_vectors)
        if new_fields:
            yield from _prune_search_cache(key, fields)
        complete_vectors = {field: packed for field, packed in packed_vectors.items() if packed}
        self._packed_vectors = complete_vectors
        matrix_bytes = b"".join(complete_vectors[field] for field in fields)
        return np.frombuffer(matrix_bytes, "<f2").reshape(len(fields), -1).astype(np.float32)


def _save_search_cache(key: str, values_by_field: Mapping[str, bytes]) -> Operation[None]:
    arguments: list[Argument] = [key]
    for field, value in values_by_field.items():
        arguments += (field, value)
    yield ScriptCall("save_search_cache", arguments)


def _prune_search_cache(key: str, fields_to_keep: Sequence[str]) -> Operation[None]:
    yield ScriptCall("prune_search_cache", [key, " ".join(fields_to_keep)])
