"""Sample job inputs on a worker, and describe each by features for `input_profiling`.

A feature is "GROUP=PHRASE", such as "pages=`pages` over 10". Features of one group describe the same field. They
contain no free text of the caller, so hints that are derived from them can be shown to every project.
"""

import json
import time
from collections.abc import Mapping, Sized
from typing import Any

import msgspec

from skillq.gateway.skill_validator import SkillValidator
from skillq.schema.introspection import SchemaNode

FEATURE_SEPARATOR = "\t"
_SAMPLES_PER_S = 50
_BURST_SAMPLES = 2000
_MAX_FIELDS = 24
_MAX_INPUT_BYTES = 256 * 1024
_MAX_TRACKED_VERSIONS = 20_000
_DOCUMENT_EXTENSIONS = {"csv", "tsv", "xlsx", "xls", "pdf", "docx", "pptx", "txt", "md", "json", "xml", "html", "zip"}
_FILE_EXTENSIONS = _DOCUMENT_EXTENSIONS | {"png", "jpg", "jpeg", "gif", "tiff"}
_CONSTANT_FEATURE = "="
"""Every sampled input has it, so that the feature string is never empty."""


class InputSampler:
    """Rate-limits the sampling of each skill version. The decision does not depend on the job's outcome."""

    def __init__(self) -> None:
        self._refill_times: dict[str, float] = {}
        """By digest, the time at which the version's token bucket is full again."""

    def should_sample(self, digest: str) -> bool:
        """Return whether the next input of the version `digest` is sampled, and if so count it against the limit."""
        now = time.monotonic()
        refill_time = max(self._refill_times.get(digest, 0), now)
        if refill_time > now + _BURST_SAMPLES / _SAMPLES_PER_S:
            return False
        if len(self._refill_times) > _MAX_TRACKED_VERSIONS:
            self._refill_times.clear()
        self._refill_times[digest] = refill_time + 1 / _SAMPLES_PER_S
        return True

    def extract_features(self, validator: SkillValidator, input_json: bytes, files: Mapping[str, Sized]) -> str:
        """Return the features of `input_json` and of the input `files`, joined by `FEATURE_SEPARATOR`."""
        features = [_CONSTANT_FEATURE]
        if len(input_json) > _MAX_INPUT_BYTES:
            features.append(f"(size)=an input over {_MAX_INPUT_BYTES // 1024} KB")
        else:
            schema = validator.input_node
            features += _extract_field_features(schema.defaults | msgspec.json.decode(input_json), schema, "")
        extensions = {name.rpartition(".")[2].lower() for name in files} & _FILE_EXTENSIONS
        features += [f"(files)=a .{extension} file" for extension in sorted(extensions)]
        total_mb = sum(map(len, files.values())) / 2**20
        features += [f"(file size)=files over {bound_mb} MB" for bound_mb in (1, 10) if total_mb > bound_mb]
        return FEATURE_SEPARATOR.join(features)


def _extract_field_features(values: dict[str, Any], schema: SchemaNode, path_prefix: str) -> list[str]:
    """Return the features of the fields that `schema` declares, to a depth of two objects."""
    features = []
    for name, field in list(schema.fields.items())[:_MAX_FIELDS]:
        value = values.get(name)
        # JSON escaping removes tabs and newlines, which separate features and samples.
        path = path_prefix + json.dumps(name, ensure_ascii=False)[1:-1].replace("=", " ")
        phrases = []
        if value is None:
            phrases = [f"no `{path}`"]
        elif field.write_only:
            continue
        elif type(value) is bool or (type(value) in (str, int) and value in field.options):
            phrases = [f"`{path}: {json.dumps(value, ensure_ascii=False)[:60]}`"]
        elif type(value) in (int, float):
            phrases = [f"`{path}` over {bound:,}" for bound in (0, 1, 10, 100, 1000, 100_000) if value > bound]
        elif type(value) is dict:
            if not path_prefix:
                features += _extract_field_features(value, field, f"{path}.")
        elif not value:
            phrases = [f"an empty `{path}`"]
        elif type(value) is str:
            phrases = [f"`{path}` of over {bound:,} characters" for bound in (100, 1000, 10_000) if len(value) > bound]
        else:
            phrases = [f"`{path}` of over {bound:,} items" for bound in (1, 10, 100, 1000) if len(value) > bound]
        features += [f"{path}={phrase}" for phrase in phrases]
    return features
