"""The stored form of a workflow's steps. The JSON field names are the keys of a workflow file."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from skillq.limits import MAX_PARALLEL, Seconds

END = "end"
"""The jump target that ends the current block of steps."""

StepKind = Literal["skill", "approve", "parallel", "steps", "if"]
_RetryCount = Annotated[int, msgspec.Meta(ge=0, le=100)]


class OnFailure(msgspec.Struct, omit_defaults=True, frozen=True, rename={"continue_on": "continue"}):
    """How a step's failure is handled: first by `use`, then by `fallback_to`, and then by `continue`."""

    use: str | None = None
    """The substitute skill, which runs in place of the one that failed."""
    params: dict[str, Any] | None = None
    """The substitute's params. None means the step's own."""
    fallback_to: str | None = None
    """The id of an earlier step, from which the workflow runs again."""
    max_retries: _RetryCount | None = None
    """How often `fallback_to` may be used. None means once, after approval."""
    continue_on: bool | list[str] = False
    """Whether the workflow continues after any error, or else the error codes after which it does."""

    def continues_after(self, error_code: str) -> bool:
        return self.continue_on is True or error_code in (self.continue_on or ())


class Step(msgspec.Struct, omit_defaults=True, rename={"condition": "if", "otherwise": "else"}):
    id: str
    description: str = ""
    condition: str | None = None
    then: str | None = None
    otherwise: str | None = None
    skill: str | None = None
    params: dict[str, Any] = {}
    files: Any = None
    for_each: str | list[Any] | None = None
    max_parallel: Annotated[int, msgspec.Meta(ge=1, le=MAX_PARALLEL)] = 200
    collect_failures: bool = False
    retries: _RetryCount | None = None
    timeout_s: Seconds | None = None
    approve: str | None = None
    parallel: list["Step"] = []
    steps: list["Step"] = []
    next: str | None = None
    on_failure: OnFailure = OnFailure()
    lines: dict[str, int] = {}
    """The line of each field in the workflow file, by dotted path."""

    @property
    def kind(self) -> StepKind:
        if self.skill is not None:
            return "skill"
        if self.approve:
            return "approve"
        if self.parallel:
            return "parallel"
        return "steps" if self.steps else "if"

    @property
    def skills(self) -> list[str]:
        """The references to the step's skill and its substitute, in that order, as far as it has them."""
        return [reference for reference in (self.skill, self.on_failure.use) if reference]

    @property
    def inner_blocks(self) -> list[list["Step"]]:
        """The sequences that a group runs: its `steps`, or one for each `parallel` branch."""
        return [self.steps] if self.steps else [[branch] for branch in self.parallel]

    def get_skill_reference(self, is_substitute: bool) -> str:
        """Return `on_failure.use` if `is_substitute`, and otherwise `skill`. The step must have it."""
        return self.skills[1 if is_substitute else 0]

    def walk_steps(self) -> Iterator["Step"]:
        """Yield this step and then its nested steps, depth first."""
        yield self
        for inner in self.parallel or self.steps:
            yield from inner.walk_steps()


class WorkflowDefinition(msgspec.Struct, omit_defaults=True):
    steps: list[Step]
    output: Any = None
    """The template of the workflow's result. None means the last data that a step returned."""
    lines: dict[str, int] = {}
    """The lines of `output` and of its fields, by dotted path."""

    def walk_steps(self) -> Iterator[Step]:
        """Yield every step, including nested ones, in the order of the file."""
        return (inner for step in self.steps for inner in step.walk_steps())

    def list_skill_references(self) -> list[str]:
        """Return each skill reference once, in order of first use."""
        return list(dict.fromkeys(reference for step in self.walk_steps() for reference in step.skills))

    def get_structure(self) -> list[Any]:
        """Return what the stored run state depends on. A run can resume on any version with an equal structure."""
        return [
            (step.id, step.kind, step.for_each is None, len(step.parallel or step.steps)) for step in self.walk_steps()
        ]
