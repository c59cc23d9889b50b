"""Read tool calls in the formats of OpenAI's and Anthropic's APIs, and answer each in the format that it came in."""

from collections.abc import Iterator, Mapping
from typing import Any

from skillq.llm_tools.definitions import Tools
from skillq.llm_tools.execution import ToolCall, run_tool_calls
from skillq.service import ServiceProtocol
from skillq.storage.operations import Operation

_ANTHROPIC_CALL_TYPE = "tool_use"
_OPENAI_RESPONSES_CALL_TYPE = "function_call"


def answer_tool_calls(
    service: ServiceProtocol, tools: Tools, reply: Any, context: Mapping[str, Any] | None, wait_s: float
) -> Operation[list[Any]]:
    """Run the tool calls in a model's `reply`, and return the messages to append; none if it called no tool."""
    provider_calls = list(_iter_provider_calls(reply))
    results = yield from run_tool_calls(service, tools, list(map(_to_tool_call, provider_calls)), context, wait_s)
    messages: list[Any] = []
    anthropic_blocks = []
    for call, result in zip(provider_calls, results, strict=True):
        if call.get("type") == _ANTHROPIC_CALL_TYPE:
            anthropic_blocks.append(
                {"type": "tool_result", "tool_use_id": call["id"], "content": result.text, "is_error": result.is_error}
            )
        elif call.get("type") == _OPENAI_RESPONSES_CALL_TYPE:
            messages.append({"type": "function_call_output", "call_id": call["call_id"], "output": result.text})
        else:
            messages.append({"role": "tool", "tool_call_id": call.get("id"), "content": result.text})
    if anthropic_blocks:  # Anthropic's API requires all results of a turn in one message.
        messages.append({"role": "user", "content": anthropic_blocks})
    return messages


def _iter_provider_calls(value: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the tool calls in `value`: a response, a message or a list of calls, as SDK objects or as plain JSON."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_provider_calls(item)
    elif isinstance(value, Mapping):
        is_chat_completions_call = isinstance(value.get("function"), Mapping)
        if is_chat_completions_call or value.get("type") in (_ANTHROPIC_CALL_TYPE, _OPENAI_RESPONSES_CALL_TYPE):
            yield value
        else:
            yield from _iter_provider_calls((value.get("choices") or ())[:1])
            for key in ("message", "tool_calls", "content", "output"):
                yield from _iter_provider_calls(value.get(key))


def _to_tool_call(provider_call: Mapping[str, Any]) -> ToolCall:
    function = provider_call.get("function")
    fields = function if isinstance(function, Mapping) else provider_call
    return ToolCall(name=str(fields.get("name")), arguments=fields.get("arguments", fields.get("input")))
