"""Runs an operation, blocking or on an event loop.

The driver serves the requests that need no connection, and passes the others to a transport's `handle_request`.
A SkillqError from a request is raised inside the operation, which may catch it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from skillq.errors import SkillqError
from skillq.storage.operations import EmitValues, Operation, ReadInputs, RunInThread, Sleep, T

InputSource = Callable[[ReadInputs], list[Any] | None]
AsyncInputSource = Callable[[ReadInputs], Awaitable[list[Any] | None]]


def drive_operation(
    operation: Operation[T], handle_request: Callable[[Any], Any], source: InputSource | None
) -> Generator[Any, None, T]:
    """Run `operation`, yield the values that it emits, and return its result. `source` serves `ReadInputs`."""
    try:
        request = next(operation)
        while True:
            reply = None
            try:
                if isinstance(request, EmitValues):
                    yield from request.values
                elif isinstance(request, ReadInputs) and source:
                    reply = source(request)
                elif isinstance(request, Sleep):
                    time.sleep(request.seconds)
                elif isinstance(request, RunInThread):
                    reply = request.function()
                else:
                    reply = handle_request(request)
            except SkillqError as error:
                request = operation.throw(error)
            else:
                request = operation.send(reply)
    except StopIteration as stop:
        result: T = stop.value
        return result


def run_to_completion(stream: Generator[Any, None, T]) -> T:
    """Return the result of `stream`, from `drive_operation`. Raise TypeError if its operation emits a value."""
    try:
        next(stream)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise TypeError("an operation that emits values must be run with stream_values")


async def advance_operation(
    operation: Operation[Any], handle_request: Callable[[Any], Awaitable[Any]], source: AsyncInputSource | None = None
) -> Any:
    """Run `operation` up to its next `EmitValues` request and return that, or to its end and return its result."""
    try:
        request = next(operation)
        while not isinstance(request, EmitValues):
            reply = None
            try:
                if isinstance(request, ReadInputs) and source:
                    reply = await source(request)
                elif isinstance(request, Sleep):
                    await asyncio.sleep(request.seconds)
                elif isinstance(request, RunInThread):
                    reply = await asyncio.to_thread(request.function)
                else:
                    reply = await handle_request(request)
            except SkillqError as error:
                request = operation.throw(error)
            else:
                request = operation.send(reply)
    except StopIteration as stop:
        return stop.value
    return request
