"""Resolve the file names in a step's `params` and `files`, and in a workflow's `output`.

Several steps may each produce an `out.csv`. A name that an expression returns therefore refers first to a file of
the steps that the expression reads, which are called its producers here.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from skillq.errors import SkillqError, format_suggestion
from skillq.expressions import Expression, Template
from skillq.expressions.templates import TemplatePath
from skillq.limits import MAX_FILES
from skillq.results import File
from skillq.workflows.expression_scope import ExpressionScope
from skillq.workflows.run_context import INPUT_KEY, RunContext, StepResult

FilesByName = dict[str, File]

# Stands for the workflow's input among the step ids in a list of producers.
_INPUT_PRODUCER = ""
_MAX_NAME_LENGTH = 1000


class FileResolver:
    def __init__(self, run: RunContext, scope: ExpressionScope) -> None:
        self._run = run
        self._scope = scope
        self._files_by_result_key: dict[str, FilesByName] = {}

    def get_files(self, result_key: str) -> FilesByName:
        """Return the files of the result `result_key`. The dictionary is cached, and must not be modified."""
        if result_key not in self._files_by_result_key:
            entries = self._run.get_result(result_key).get("files", ())
            self._files_by_result_key[result_key] = {entry["name"]: File(**entry) for entry in entries}
        return self._files_by_result_key[result_key]

    def add_referenced_files(
        self,
        template: Template,
        rendered: Any,
        files: FilesByName,
        previous_key: str | None,
        for_each: Template | None = None,
    ) -> tuple[Any, FilesByName]:
        """Return `rendered`, the value of `template`, and `files` plus the files that its strings name.

        If a different file already has that name, the new one is added as STEP/NAME and the string is changed to match.
        `previous_key` is the key of the latest result with files. If it is None, only files that steps produced count.
        """
        referenced: FilesByName = {}

        def resolve_name(name: str, producers: Iterable[str]) -> str:
            if previous_key is None:
                producers = (producer for producer in producers if producer != _INPUT_PRODUCER)
            producer, file = self._find_produced_file(name, producers)
            if file is None and previous_key is not None:
                file = self._find_file(name, previous_key)
            if file is None:
                return name
            if (referenced.get(name) or files.get(name, file)).sha256 != file.sha256:
                name = f"{producer or 'input'}/{name}"
            referenced[name] = File(name=name, size=file.size, sha256=file.sha256)
            return name

        def resolve_value(value: Any, path: TemplatePath, producers: list[str] | None) -> Any:
            """`producers` is None outside an expression's value. Of such a value, only a string or a list is read."""
            is_expression = path in template.expressions_by_path
            is_literal = producers is None and not is_expression
            if producers is None and is_expression:
                producers = _list_producers(template.expressions_by_path[path], for_each)
            if type(value) is str and len(value) <= _MAX_NAME_LENGTH:
                return resolve_name(value, producers or ())
            if type(value) is list and (is_literal or (is_expression and len(value) <= MAX_FILES)):
                return [resolve_value(item, (*path, index), producers) for index, item in enumerate(value)]
            if type(value) is dict and is_literal:
                return {key: resolve_value(item, (*path, key), None) for key, item in value.items()}
            return value

        rendered = resolve_value(rendered, (), None)
        return rendered, (files | referenced if referenced else files)

    def select_files(
        self, template: Template, rendered: Any, previous_key: str, for_each: Template | None
    ) -> FilesByName:
        """Return the files that `rendered`, the value of a step's `files` template, selects.

        A selector is a file name or an entry of a result's `files`. `rendered` is one selector, a list of selectors
        or of lists of them, or a mapping from new names to selectors.
        """
        selections: list[tuple[TemplatePath, str | None, Any]]
        if isinstance(rendered, dict) and "sha256" not in rendered:
            selections = [((new_name,), new_name, selector) for new_name, selector in rendered.items()]
        else:
            selections = [
                ((index,), None, selector)
                for index, selectors in enumerate(_to_list(rendered))
                for selector in _to_list(selectors)
            ]
        files: FilesByName = {}
        for path, new_name, selector in selections:
            expressions = template.expressions_by_path.get(()) or template.expressions_by_path.get(path, [])
            file = self._resolve_selector(selector, _list_producers(expressions, for_each), previous_key)
            name = new_name or file.name
            if files.setdefault(name, File(name=name, size=file.size, sha256=file.sha256)).sha256 != file.sha256:
                message = f'Two files would be called "{name}". Write files as NEW_NAME: FILE.'
                raise SkillqError("INVALID_INPUT", message)
        return files

    def _resolve_selector(self, selector: Any, producers: list[str], previous_key: str) -> File:
        if not isinstance(selector, str):
            try:
                return msgspec.convert(selector, File)
            except msgspec.ValidationError:
                raise SkillqError("INVALID_INPUT", f"files takes file names, got {selector!r:.60}.") from None
        _, file = self._find_produced_file(selector, producers)
        if file := file or self._find_file(selector, previous_key):
            return file
        hint = format_suggestion(selector, self.get_files(INPUT_KEY) | self.get_files(previous_key))
        hint = hint or " Refer to the file of an earlier step as STEP/NAME."
        raise SkillqError("INVALID_INPUT", f'There is no file "{selector:.200}".{hint}')

    def _find_produced_file(self, name: str, producers: Iterable[str]) -> tuple[str, File | None]:
        """Return which of `producers` has a file `name`, and that file. Raises INVALID_INPUT if it is ambiguous."""
        matches: dict[str, tuple[str, File]] = {}
        for producer in dict.fromkeys(producers):
            result_key = self._scope.get_result_key(producer)
            if (result_key or producer == _INPUT_PRODUCER) and (file := self.get_files(result_key).get(name)):
                matches[file.sha256] = producer, file
        if len(matches) > 1:
            candidates = " or of ".join(producer or "the input" for producer, _ in matches.values())
            raise SkillqError("INVALID_INPUT", f'"{name}" could be the file of {candidates}. Name it as STEP/{name}.')
        return next(iter(matches.values()), (_INPUT_PRODUCER, None))

    def _find_file(self, name: str, previous_key: str) -> File | None:
        """Look for `name` in the previous result, then in the workflow's input, and then read it as STEP/NAME."""
        if file := self.get_files(previous_key).get(name) or self.get_files(INPUT_KEY).get(name):
            return file
        step_id, _, name_in_step = name.partition("/")
        if name_in_step and (result_key := self._scope.get_result_key(step_id)):
            return self.get_files(result_key).get(name_in_step)
        return None


def _to_list(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def _list_producers(expressions: list[Expression], for_each: Template | None) -> list[str]:
    """Return the steps that `expressions` read. Reading `item` counts as reading what `for_each` reads."""
    producers = []
    for expression in expressions:
        for reference in expression.references:
            variable, *keys = reference.path
            if variable == "item" and for_each:
                producers += _list_producers([inner for _, inner in for_each.expressions], None)
            elif variable == "steps":
                producers.append(keys[0])
            elif variable in ("input", "files"):
                producers.append(_INPUT_PRODUCER)
    return producers


def merge_files(results: Mapping[Any, StepResult], data: Any) -> list[dict[str, Any]]:
    """Return the files of all `results`, which are keyed by branch id or item index, as `data` is.

    A name that several results share becomes KEY/NAME, and the strings in `data[KEY]` are updated in place to match.
    """
    name_counts = Counter(file["name"] for result in results.values() for file in result.get("files", ()))
    merged = []
    for key, result in results.items():
        files = result.get("files", ())
        new_names = {file["name"]: f"{key}/{file['name']}" for file in files if name_counts[file["name"]] > 1}
        if new_names:
            data[key] = _replace_names(result.get("data"), new_names)
        merged += [file | {"name": new_names.get(file["name"], file["name"])} for file in files]
    return merged


def _replace_names(data: Any, new_names: dict[str, str]) -> Any:
    if type(data) is dict:
        return {key: _replace_names(item, new_names) for key, item in data.items()}
    if type(data) is list:
        return [_replace_names(item, new_names) for item in data]
    return new_names.get(data, data) if type(data) is str else data
