"""A search index that adds one project's labelled requests to the shared index, which it does not modify."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skillq.search import tokenization
from skillq.search.embeddings import Vectors, normalize_rows
from skillq.search.feedback import LabelledRequest
from skillq.search.index import Corpus, SearchIndex, compute_cosines

# These parameters were tuned on the ToolE data set, with benchmarks/retrieval.py.
_SKILL_TEXT_WEIGHT = 4
"""In a skill's embedding, its own text has the weight of this many requests."""
_NEAREST_REQUEST_WEIGHT = 0.4
"""The weight of a skill's most similar request, relative to the combined embedding."""
_POPULARITY_WEIGHT = 0.03
# These apply if a person has labelled a request that has exactly the query's terms.
_RIGHT_SKILL_FACTOR = 2.0
_WRONG_SKILL_FACTOR = 0.2


class ProjectSearchIndex(SearchIndex):
    _KEYWORD_WEIGHT = 0.3

    def __init__(
        self,
        shared_index: SearchIndex,
        labelled_requests: Sequence[LabelledRequest],
        vectors_by_request: Mapping[str, Vectors],
    ) -> None:
        """If `shared_index` has an embedder, `vectors_by_request` must have every one of `labelled_requests`."""
        shared_corpus = shared_index.corpus
        positions_by_name = {row.name: position for position, row in enumerate(shared_corpus.rows)}
        requests_by_position: dict[int, list[str]] = defaultdict(list)
        self._person_labels: dict[frozenset[int], tuple[list[int], list[int]]] = {}
        """By the terms of a request, the positions of the right skills and of the wrong skills."""
        for label in labelled_requests:
            right_positions = [positions_by_name[name] for name in label.skills if name in positions_by_name]
            wrong_positions = [positions_by_name[name] for name in label.wrong if name in positions_by_name]
            for position in right_positions:
                requests_by_position[position].append(label.request)
            if label.by_person and (terms := frozenset(tokenization.count_terms(label.request))):
                self._person_labels[terms] = (right_positions, wrong_positions)
        self._labelled_positions = list(requests_by_position)
        self._request_counts = np.array([len(requests) for requests in requests_by_position.values()], int)

        corpus = Corpus(rows=shared_corpus.rows, terms=[*shared_corpus.terms], weights=[*shared_corpus.weights])
        for position, requests in requests_by_position.items():
            term_weights = Counter[int](corpus.get_term_weights(position))
            term_weights.update(tokenization.count_terms("\n".join(requests)))
            corpus.terms[position], corpus.weights[position] = Corpus.pack_term_weights(term_weights)

        vectors = shared_index.vectors
        if vectors is not None and requests_by_position:
            # The requests of one skill are adjacent rows, from that skill's element of `_request_starts`.
            self._request_vectors = np.stack(
                [vectors_by_request[request] for requests in requests_by_position.values() for request in requests]
            )
            self._request_starts = np.cumsum(self._request_counts) - self._request_counts
            request_sums = np.add.reduceat(self._request_vectors, self._request_starts)
            vectors = vectors.copy()
            vectors[self._labelled_positions] = normalize_rows(
                _SKILL_TEXT_WEIGHT * vectors[self._labelled_positions] + request_sums
            )
        super().__init__(corpus, shared_index.embedder, vectors)

    def _compute_similarities(self, query_vectors: Vectors) -> Vectors:
        cosines = super()._compute_similarities(query_vectors)
        if positions := self._labelled_positions:
            request_cosines = compute_cosines(query_vectors, self._request_vectors)
            nearest_cosines = np.maximum.reduceat(request_cosines, self._request_starts, axis=1)
            cosines[:, positions] += _NEAREST_REQUEST_WEIGHT * (nearest_cosines - cosines[:, positions]).clip(0)
        return cosines

    def _score_skills(self, query_parts: list[str], mask: NDArray[np.bool_]) -> NDArray[Any]:
        scores = super()._score_skills(query_parts, mask)
        scores[self._labelled_positions] *= 1 + _POPULARITY_WEIGHT * np.log1p(self._request_counts)
        if label := self._person_labels.get(frozenset(tokenization.count_terms(query_parts[0]))):
            right_positions, wrong_positions = label
            scores[right_positions] *= _RIGHT_SKILL_FACTOR
            scores[wrong_positions] *= _WRONG_SKILL_FACTOR
        return scores
