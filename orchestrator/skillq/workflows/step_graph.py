"""The control-flow graph of a workflow.

A block is a list of steps that run in sequence: the top level, the contents of a `steps` group, or one branch of a
`parallel` group. The jumps `next`, `then` and `else` stay within a block.
"""

import graphlib
import itertools
from collections.abc import Iterator

from skillq.catalog.workflow_definition import END, Step, WorkflowDefinition


class StepGraph:
    def __init__(self, definition: WorkflowDefinition) -> None:
        self.steps = {step.id: step for step in definition.walk_steps()}
        self.blocks: list[list[Step]] = [definition.steps]
        """Each block comes before those that are nested in it."""
        self.parent_by_step_id: dict[str, Step] = {}
        """The group that directly contains each nested step."""
        for step in self.steps.values():
            self.blocks += step.inner_blocks
            self.parent_by_step_id |= {inner.id: step for inner in step.parallel or step.steps}
        self.block_by_step_id = {step.id: block for block in self.blocks for step in block}
        self._default_next_ids = {
            step.id: next_step.id for block in self.blocks for step, next_step in itertools.pairwise(block)
        }

    def get_next_id(self, step: Step, jump: str | None = None) -> str | None:
        """Return the step after `step`: `jump`, its `next`, or the one below it. None means the end of the block."""
        target = jump or step.next or self._default_next_ids.get(step.id, END)
        return None if target == END else target

    def list_next_ids(self, step: Step) -> list[str | None]:
        """Return the successors of `step`: two for an `if` step (true, then false), and otherwise one."""
        if step.kind == "if":
            return [self.get_next_id(step, step.then), self.get_next_id(step, step.otherwise)]
        return [self.get_next_id(step)]

    def sort_block(self, block: list[Step]) -> list[Step]:
        """Return the steps of `block` in topological order. Raises graphlib.CycleError."""
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter({step.id: () for step in block})
        for step in block:
            for next_id in filter(None, self.list_next_ids(step)):
                sorter.add(next_id, step.id)
        return [self.steps[step_id] for step_id in sorter.static_order()]

    def list_reachable_steps(self, start: Step) -> list[Step]:
        """Return `start` and the steps of its block that can run after it, breadth first."""
        reachable = [start]
        seen_ids = {start.id}
        for step in reachable:  # The loop appends to the list.
            for next_id in self.list_next_ids(step):
                if next_id and next_id not in seen_ids:
                    seen_ids.add(next_id)
                    reachable.append(self.steps[next_id])
        return reachable

    def iterate_enclosing_steps(self, step: Step) -> Iterator[Step]:
        """Yield `step` and then the groups that contain it, innermost first."""
        yield step
        if parent := self.parent_by_step_id.get(step.id):
            yield from self.iterate_enclosing_steps(parent)

    def find_predecessors(self) -> dict[str, set[str]]:
        """Return, for each step id, the ids of the steps that can have finished before it starts."""
        predecessors: dict[str, set[str]] = {step_id: set() for step_id in self.steps}
        for block in self.blocks:
            for step in self.sort_block(block):
                if parent := self.parent_by_step_id.get(step.id):
                    predecessors[step.id] |= predecessors[parent.id]
                for next_id in filter(None, self.list_next_ids(step)):
                    predecessors[next_id] |= predecessors[step.id] | {inner.id for inner in step.walk_steps()}
        return predecessors
