"""Adapters for the OpenAI and Anthropic SDKs, and the parsing of model replies.

To the agent, a model is a function that takes chat messages and a JSON Schema, and returns text or a decoded object.
"""

import contextlib
import importlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from skillq.errors import SkillqError

Messages = list[dict[str, str]]
ModelFunction = Callable[[Messages, dict[str, Any]], Any]

NO_MODEL_MESSAGE = """\
No model is configured. Install skillq[agent], and set one of these:
  SKILLQ_MODEL=openai:NAME      with OPENAI_API_KEY; OPENAI_BASE_URL for any compatible server
  SKILLQ_MODEL=anthropic:NAME   with ANTHROPIC_API_KEY"""
TIMEOUT_S = 60
_MAX_TOKENS = 4096
_CODES_BY_HTTP_STATUS = {401: "UNAUTHORIZED", 403: "FORBIDDEN", 408: "TIMEOUT", 413: "TOO_LARGE", 429: "RATE_LIMITED"}


def resolve_model(model: str | Callable[..., Any]) -> ModelFunction:
    """Return the function for `model`: `openai:NAME`, `anthropic:NAME`, or a function whose schema is optional."""
    if callable(model):
        try:
            inspect.signature(model).bind([], {})
        except TypeError:
            return lambda messages, schema: model(messages)
        return model
    provider, _, name = model.strip().partition(":")
    if provider.lower() not in ("openai", "anthropic") or not name:
        raise SkillqError("INVALID_INPUT", f'model must be openai:NAME or anthropic:NAME, got "{model:.80}".')
    return OpenAI(name) if provider.lower() == "openai" else Anthropic(name)


class Provider:
    """A model function that calls an SDK.

    It requests structured output that follows the schema. If the server rejects that, it relies on the prompt alone
    from then on.
    """

    package: str
    """The import name of the SDK."""

    def __init__(self, name: str, client: Any = None) -> None:
        """`name` is the model's name. `client` is an SDK client; by default one is created from the environment."""
        try:
            self._sdk = importlib.import_module(self.package)
        except ImportError:
            message = f"The model {name} needs the package {self.package}. Install skillq[agent]."
            raise SkillqError("MISSING_DEPENDENCY", message) from None
        self._name = name
        self._supports_schema = True
        with self._translate_errors():
            self._client = client or self._create_client()

    def __call__(self, messages: Messages, schema: dict[str, Any]) -> Any:
        with self._translate_errors():
            if self._supports_schema:
                with contextlib.suppress(self._sdk.BadRequestError, self._sdk.UnprocessableEntityError):
                    return self._request_completion(messages, schema)
            reply = self._request_completion(messages, None)
            self._supports_schema = False
            return reply

    def close(self) -> None:
        self._client.close()

    def _create_client(self) -> Any:
        raise NotImplementedError

    def _request_completion(self, messages: Messages, schema: dict[str, Any] | None) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert SDK exceptions to `SkillqError`. The SDK has already retried by the time it raises."""
        try:
            yield
        except self._sdk.APITimeoutError as error:
            raise SkillqError("TIMEOUT", f"The request to the model {self._name} timed out.") from error
        except self._sdk.APIStatusError as error:
            code = _CODES_BY_HTTP_STATUS.get(error.status_code, "UNAVAILABLE")
            message = f"The model {self._name} returned HTTP {error.status_code}: {error.message:.300}"
            is_retryable = code in ("TIMEOUT", "RATE_LIMITED") or error.status_code >= 500
            raise SkillqError(code, message, retryable=is_retryable) from error
        except Exception as error:
            message = f"The model {self._name} cannot be used: {error!s:.300}"
            is_retryable = isinstance(error, self._sdk.APIConnectionError)
            raise SkillqError("UNAVAILABLE", message, retryable=is_retryable) from error


class OpenAI(Provider):
    package = "openai"

    def _create_client(self) -> Any:
        # A self-hosted server often needs no API key, but the SDK requires one.
        api_key = os.environ.get("OPENAI_API_KEY") or ("none" if os.environ.get("OPENAI_BASE_URL") else None)
        return self._sdk.OpenAI(api_key=api_key, timeout=TIMEOUT_S)

    def _request_completion(self, messages: Messages, schema: dict[str, Any] | None) -> Any:
        options: dict[str, Any] = {}
        if schema:
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        response = self._client.chat.completions.create(
            model=self._name, messages=messages, max_completion_tokens=4 * _MAX_TOKENS, **options
        )
        if not response.choices:
            return ""
        return response.choices[0].message.content or ""


class Anthropic(Provider):
    package = "anthropic"

    def _create_client(self) -> Any:
        return self._sdk.Anthropic(timeout=TIMEOUT_S)

    def _request_completion(self, messages: Messages, schema: dict[str, Any] | None) -> Any:
        options: dict[str, Any] = {}
        if schema:  # A forced tool call makes the reply follow the schema.
            options["tools"] = [{"name": "reply", "input_schema": schema}]
            options["tool_choice"] = {"type": "tool", "name": "reply"}
        system_message, *turns = messages
        response = self._client.messages.create(
            model=self._name, system=system_message["content"], messages=turns, max_tokens=_MAX_TOKENS, **options
        )
        for block in response.content:
            if block.type == "tool_use":
                return block.input
        return "".join(block.text for block in response.content if block.type == "text")


def parse_json_object(reply: Any) -> dict[str, Any]:
    """Return the first JSON object in `reply`, ignoring `<think>` blocks, code fences and prose. Raise ValueError."""
    if isinstance(reply, dict):
        return reply
    text = re.sub(r"(?s)^.*</think>", "", str(reply))
    if "{" not in text:
        raise ValueError("It holds no JSON object")
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))
    except RecursionError:
        raise ValueError("It is nested too deeply") from None
    return dict(value)
