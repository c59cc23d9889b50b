"""Rank skills for a query by BM25, combined with the cosine similarity of embeddings if a model is configured.

A term is the 32-bit hash of a word stem. A skill's position is its index in `Corpus.rows` and in every score array.
"""

import heapq
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from skillq.catalog.manifest import Manifest
from skillq.results import SearchHit, SearchResults
from skillq.search import tokenization
from skillq.search.embeddings import Embedder, Vectors

# The ranking parameters were tuned on the data sets of benchmarks/retrieval.py, as one configuration for all of them.
_BM25_K1 = 1.4
_BM25_B = 0.8
_WHOLE_QUERY_WEIGHT = 0.25
_STRONG_MATCH_FACTOR = 1.9
"""Multiplied by the highest possible IDF, it is the BM25 score of a match on about two rare words."""
_MIN_COSINE = 0.05
_MIN_SECOND_DOMAIN_RATIO = 0.3

_MAX_DESCRIPTION_CHARS = 500
_MAX_CACHED_MASKS = 200
_MAX_TERM_WEIGHT = 6e4  # It must fit in a float16.


class IndexedSkill(msgspec.Struct, array_like=True):
    manifest_hash: str
    name: str
    description: str
    kind: str
    domain: str
    tags: list[str]


class Corpus(msgspec.Struct):
    """The weighted terms of all skills, in the form in which Redis caches them. The three lists are parallel."""

    rows: list[IndexedSkill] = []
    terms: list[bytes] = []
    """For each skill, an array of little-endian uint32."""
    weights: list[bytes] = []
    """For each skill, an array of little-endian float16."""

    def add_skills(self, skills_by_hash: Mapping[str, Manifest]) -> None:
        for manifest_hash, skill in skills_by_hash.items():
            terms, weights = self.pack_term_weights(tokenization.weigh_skill_terms(skill))
            self.terms.append(terms)
            self.weights.append(weights)
            self.rows.append(
                IndexedSkill(
                    manifest_hash=manifest_hash,
                    name=skill.name,
                    description=skill.description[:_MAX_DESCRIPTION_CHARS],
                    kind=skill.kind,
                    domain=skill.domain,
                    tags=skill.tags,
                )
            )

    @staticmethod
    def pack_term_weights(weights_by_term: Mapping[int, float]) -> tuple[bytes, bytes]:
        """Return one skill's elements of `terms` and `weights`."""
        terms = np.fromiter(weights_by_term, "<u4")
        weights = np.fromiter(weights_by_term.values(), "<f4").clip(0, _MAX_TERM_WEIGHT).astype("<f2")
        return terms.tobytes(), weights.tobytes()

    def get_term_weights(self, position: int) -> dict[int, Any]:
        terms = np.frombuffer(self.terms[position], "<u4")
        weights = np.frombuffer(self.weights[position], "<f2")
        return dict(zip(terms.tolist(), weights.tolist(), strict=True))

    def select_skills(self, manifest_hashes: set[str]) -> "Corpus":
        """Return a new corpus of the skills whose hash is in `manifest_hashes`."""
        positions = [position for position, row in enumerate(self.rows) if row.manifest_hash in manifest_hashes]
        return Corpus(
            rows=[self.rows[position] for position in positions],
            terms=[self.terms[position] for position in positions],
            weights=[self.weights[position] for position in positions],
        )


class SearchIndex:
    """An immutable inverted index, which threads can share. `vectors` has one embedding for each skill of `corpus`."""

    _KEYWORD_WEIGHT = 0.6
    """The weight of the BM25 score, relative to the cosine similarity."""

    def __init__(self, corpus: Corpus, embedder: Embedder | None = None, vectors: Vectors | None = None) -> None:
        self.corpus = corpus
        self.embedder = embedder
        self.vectors = vectors
        self._rows = corpus.rows
        self._domain_ids = np.unique([row.domain for row in self._rows], return_inverse=True)[1]
        self._masks: dict[Hashable, NDArray[np.bool_]] = {}

        # A posting is one term of one skill. These three arrays have one element for each posting.
        skill_count = len(self._rows)
        terms = np.frombuffer(b"".join(corpus.terms), "<u4")
        weights = np.frombuffer(b"".join(corpus.weights), "<f2")
        positions = np.repeat(np.arange(skill_count), [len(packed_terms) // 4 for packed_terms in corpus.terms])

        lengths = np.bincount(positions, weights, skill_count)
        mean_length = max(lengths.sum() / max(skill_count, 1), 1)
        length_norms = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / mean_length)
        # After sorting by term, the postings of `_terms[i]` are those from `_starts[i]` to `_ends[i]`.
        order = np.argsort(terms, kind="stable")
        self._terms, self._starts, skills_per_term = np.unique(terms[order], return_index=True, return_counts=True)
        self._ends = self._starts + skills_per_term
        idf = np.log(1 + (skill_count - skills_per_term + 0.5) / (skills_per_term + 0.5))
        self._posting_positions = positions[order]
        self._posting_scores = (weights / (weights + length_norms[positions]))[order] * np.repeat(idf, skills_per_term)

    @classmethod
    def from_manifests(cls, skills: Sequence[Manifest], embedder: Embedder | None = None) -> "SearchIndex":
        corpus = Corpus()
        corpus.add_skills({str(position): skill for position, skill in enumerate(skills)})
        return cls(corpus, embedder, embedder.embed_skills(skills) if embedder and skills else None)

    def search(
        self,
        query: str,
        limit: int,
        predicate: Callable[[IndexedSkill], bool] | None = None,
        predicate_key: Hashable = None,
    ) -> SearchResults:
        """Return the best `limit` skills for `query` that satisfy `predicate`. An empty query lists skills by name.

        The predicate's results are cached under `predicate_key`, so equal keys must mean equivalent predicates.
        """
        if not self._rows:
            return SearchResults()
        mask = self._get_mask(predicate, predicate_key)
        scores = self._score_skills(tokenization.split_query(query), mask) if query.strip() else mask.astype(float)
        matches = np.flatnonzero(scores > 0)
        if len(matches) > limit:
            min_score = np.partition(scores[matches], -limit)[-limit]
            matches = matches[scores[matches] >= min_score]
        best = heapq.nsmallest(limit, matches.tolist(), key=lambda match: (-scores[match], self._rows[match].name))
        hits = SearchResults()
        for position in self._include_second_domain(best, scores):
            row = self._rows[position]
            score = round(float(scores[position]), 4)
            hits.append(
                SearchHit(name=row.name, description=row.description, kind=row.kind, domain=row.domain, score=score)
            )
        return hits

    def _get_mask(self, predicate: Callable[[IndexedSkill], bool] | None, key: Hashable) -> NDArray[np.bool_]:
        if predicate is None:
            return np.ones(len(self._rows), bool)
        if (mask := self._masks.get(key)) is None:
            mask = np.fromiter(map(predicate, self._rows), bool)
            # The dictionary is replaced and not modified, because other threads read it.
            self._masks = {key: mask} | (self._masks if len(self._masks) < _MAX_CACHED_MASKS else {})
        return mask

    def _score_skills(self, query_parts: list[str], mask: NDArray[np.bool_]) -> NDArray[Any]:
        """Score each skill mainly by the part that it matches best, and partly by `query_parts[0]`, the whole query."""
        scores = np.stack([self._compute_bm25(part) for part in query_parts]) * mask
        part_maxima = np.maximum(scores.max(1, keepdims=True), 1e-9)
        if self.embedder and self.vectors is not None:
            # Keywords get their full weight only for a strong match. Otherwise the embeddings decide.
            strong_score = _STRONG_MATCH_FACTOR * np.log(len(self._rows) + 1)
            keyword_scores = (scores / np.maximum(part_maxima, strong_score)) ** 1.7
            cosines = self._compute_similarities(self.embedder.embed_texts(query_parts))
            is_match = (cosines > _MIN_COSINE) | (scores > 0)
            scores = np.where(is_match, cosines.clip(0) + self._KEYWORD_WEIGHT * keyword_scores, 0) * mask
            scores /= np.maximum(scores.max(1, keepdims=True), 0.1) ** 0.25
        else:
            # Each part is normalized separately, but one with only weak matches, such as "Thank you.", counts less.
            best_part_score = part_maxima[1:].max() if len(query_parts) > 1 else part_maxima.max()
            scores = scores / part_maxima * np.sqrt((part_maxima / best_part_score).clip(max=1))
        combined: NDArray[Any] = _WHOLE_QUERY_WEIGHT * scores[0] + (1 - _WHOLE_QUERY_WEIGHT) * scores.max(0)
        return combined

    def _compute_similarities(self, query_vectors: Vectors) -> Vectors:
        assert self.vectors is not None
        return compute_cosines(query_vectors, self.vectors)

    def _compute_bm25(self, text: str) -> NDArray[Any]:
        query_terms = np.fromiter(tokenization.count_terms(text), np.uint32)
        term_indexes = np.searchsorted(self._terms, query_terms)
        is_in_range = term_indexes < len(self._terms)
        term_indexes = term_indexes[is_in_range]
        term_indexes = term_indexes[self._terms[term_indexes] == query_terms[is_in_range]]
        # The empty slice keeps `concatenate` valid if no term matches.
        spans = [slice(0), *map(slice, self._starts[term_indexes].tolist(), self._ends[term_indexes].tolist())]
        positions = np.concatenate([self._posting_positions[span] for span in spans])
        scores = np.concatenate([self._posting_scores[span] for span in spans])
        return np.bincount(positions, scores, len(self._rows))

    def _include_second_domain(self, best: list[int], scores: NDArray[Any]) -> list[int]:
        """If all of `best` are in one domain, replace the last with a good match from another domain.

        Otherwise many similar skills could hide the skill for the second task in a request.
        """
        if len(best) < 2 or any(self._domain_ids[position] != self._domain_ids[best[0]] for position in best):
            return best
        other_scores = np.where(self._domain_ids != self._domain_ids[best[0]], scores, 0)
        other_best = int(other_scores.argmax())
        if other_scores[other_best] < _MIN_SECOND_DOMAIN_RATIO * scores[best[0]]:
            return best
        return [*best[:-1], other_best]


def compute_cosines(query_vectors: Vectors, indexed_vectors: Vectors) -> Vectors:
    """Return the dot products, with one row for each query vector. Unlike `@`, einsum wakes no BLAS threads."""
    cosines: Vectors = np.einsum("sd,pd->ps", indexed_vectors, query_vectors)
    return cosines
