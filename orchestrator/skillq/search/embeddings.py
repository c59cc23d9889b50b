"""Convert texts to embedding vectors with an ONNX model from the Hugging Face hub or a local directory."""

import contextlib
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.search import tokenization

Vectors = NDArray[np.float32]
"""A matrix with one embedding in each row."""

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_MODEL_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_MAX_TOKENS = 128
_MAX_BATCH_SIZE = 16
_MAX_EXAMPLES = 10
_EXAMPLES_WEIGHT = 2


class Embedder:
    """A sentence-transformers model with mean pooling."""

    def __init__(self, name: str) -> None:
        """`name` is a directory or a model on the hub. Raise MISSING_DEPENDENCY if it cannot be loaded."""
        try:
            import onnxruntime
            import tokenizers

            model_path, tokenizer_path = _find_model_files(name)
            self._tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_path)).compile()
            options = onnxruntime.SessionOptions()
            # Threads that spin after a run would take the cores from the ranking that follows it.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            self._session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
        except ImportError:
            message = "SKILLQ_SEARCH_MODEL is set, and semantic search needs an extra. Install skillq[semantic]."
            raise SkillqError("MISSING_DEPENDENCY", message) from None
        except Exception as error:  # onnxruntime, tokenizers and huggingface_hub have no common base exception.
            reason = str(error).partition("\n")[0][:300]
            message = f'SKILLQ_SEARCH_MODEL needs a model.onnx and a tokenizer.json, and "{name}" failed: {reason}'
            raise SkillqError("MISSING_DEPENDENCY", message) from None
        self._truncation = tokenizers.Truncation(_MAX_TOKENS)
        self._unknown_token_ids = {*map(self._tokenizer.token_to_id, ("[UNK]", "<unk>"))}
        self._input_names = [model_input.name for model_input in self._session.get_inputs()]
        self.id = _compute_model_id(model_path)
        """Identifies the model's weights in cache keys."""

    def embed_texts(self, texts: Sequence[str]) -> Vectors:
        """Return one vector for each of `texts`.

        A vector's norm is 1, reduced by the share of unknown tokens, so an unsupported script has little effect.
        """
        token_lists = [self._tokenizer.encode(text, padding=None, truncation=self._truncation).ids for text in texts]
        lengths = [len(tokens) for tokens in token_lists]
        order = sorted(range(len(texts)), key=lengths.__getitem__)
        batches: list[list[int]] = []
        for index in order:  # A batch is padded to its longest text, so it holds only texts of similar length.
            batch = batches[-1] if batches else []
            if batch and len(batch) < _MAX_BATCH_SIZE and lengths[index] <= 1.25 * lengths[batch[0]] + 2:
                batch.append(index)
            else:
                batches.append([index])
        vectors = np.concatenate([self._run_model([token_lists[index] for index in batch]) for batch in batches])
        norms = np.array([self._compute_norm(tokens) for tokens in token_lists], np.float32)
        scaled_vectors: Vectors = normalize_rows(vectors[np.argsort(order)]) * norms[:, None]
        return scaled_vectors

    def embed_skills(self, skills: Sequence[Manifest]) -> Vectors:
        """Return a unit vector for each of `skills`. Its examples have twice the weight of its description."""
        vectors = self.embed_texts(
            [f"{tokenization.get_name_text(skill)}: {tokenization.get_description_text(skill)}" for skill in skills]
        )
        query_lists = [tokenization.get_example_queries(skill)[:_MAX_EXAMPLES] for skill in skills]
        if any(query_lists):
            query_vectors = self.embed_texts([query for queries in query_lists for query in queries])
            groups = np.split(query_vectors, np.cumsum([*map(len, query_lists)]))[:-1]
            vectors += np.stack([group.sum(0) / max(len(group), 1) * _EXAMPLES_WEIGHT for group in groups])
        return normalize_rows(vectors)

    def _compute_norm(self, tokens: list[int]) -> float:
        """Return 1 if the model knows all of `tokens`, falling to nearly 0 when half are unknown."""
        unknown_count = sum(token in self._unknown_token_ids for token in tokens)
        content_count = max(len(tokens) - 2, 1)  # The first and last tokens are markers.
        return max(1 - 2 * unknown_count / content_count, 0.001)

    def _run_model(self, token_lists: list[list[int]]) -> Vectors:
        """Return the sum of the token embeddings of each of `token_lists`."""
        token_ids, attention_mask = np.zeros((2, len(token_lists), max(map(len, token_lists))), np.int64)
        for index, tokens in enumerate(token_lists):
            token_ids[index, : len(tokens)] = tokens
            attention_mask[index, : len(tokens)] = 1
        inputs = {"input_ids": token_ids, "attention_mask": attention_mask, "token_type_ids": np.zeros_like(token_ids)}
        token_embeddings, *_ = self._session.run(None, {name: inputs[name] for name in self._input_names})
        pooled: Vectors = (token_embeddings * attention_mask[:, :, None].astype(np.float32)).sum(1)
        return pooled


@cache
def load_embedder(name: str) -> Embedder:
    """Return the process's embedder for `name`, a value of SKILLQ_SEARCH_MODEL."""
    return Embedder(DEFAULT_MODEL if name == "default" else name)


def normalize_rows(vectors: Vectors) -> Vectors:
    unit_vectors: Vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    return unit_vectors


def _compute_model_id(model_path: Path) -> str:
    """Hash the file's size and one megabyte from its middle, which is much faster than hashing all of it."""
    size = model_path.stat().st_size
    with model_path.open("rb") as file:
        file.seek(size // 2)
        return hashlib.sha256(b"%d %b" % (size, file.read(1 << 20))).hexdigest()[:16]


def _find_model_files(name: str) -> tuple[Path, Path]:
    """Return the paths of the model and of its tokenizer. The caller fails to load them if they do not exist."""
    directory = Path(name).expanduser()
    if not directory.is_dir():
        directory = _download_model(name)
    model_paths = (directory / file_name for file_name in _MODEL_FILES)
    return next((path for path in model_paths if path.exists()), directory), directory / "tokenizer.json"


def _download_model(name: str) -> Path:
    """Return the model's cache directory. Cached files are not revalidated, so a search never waits for the hub."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if not any(isinstance(try_to_load_from_cache(name, file_name), str) for file_name in _MODEL_FILES):
        for file_name in _MODEL_FILES:
            with contextlib.suppress(errors.EntryNotFoundError):
                hf_hub_download(name, file_name)
                break
    cached_path = try_to_load_from_cache(name, "tokenizer.json")
    return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(name, "tokenizer.json")).parent
