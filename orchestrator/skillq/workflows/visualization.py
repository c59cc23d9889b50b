"""Render a workflow definition as a Mermaid flowchart, or as nodes and edges for the console."""

import re
from collections.abc import Iterator
from typing import Literal

from skillq.catalog.workflow_definition import Step, StepKind, WorkflowDefinition
from skillq.results import Record
from skillq.workflows.step_graph import StepGraph

EdgeLabel = Literal["", "yes", "no", "on failure"]

_KIND_LABELS = {"approve": "approval", "parallel": "in parallel"}
_MERMAID_SHAPES = {"if": '{{"{}"}}', "approve": '[/"{}"/]', "skill": '["{}"]', "for_each": '[["{}"]]'}
_MAX_LABEL_LENGTH = 80


class GraphNode(Record):
    id: str
    kind: StepKind
    inside: str | None
    """The id of the `parallel` or `steps` group that contains the step."""
    skills: list[str]
    condition: str | None
    for_each: bool
    description: str


class GraphEdge(Record):
    source: str
    target: str | None
    """None means the end of the block."""
    label: EdgeLabel


class Graph(Record):
    nodes: list[GraphNode]
    """In the order of the definition."""
    edges: list[GraphEdge]


def build_graph(definition: WorkflowDefinition) -> Graph:
    """Return a node for each step of `definition`, and an edge for each transition and each `fallback_to`."""
    step_graph = StepGraph(definition)
    nodes = []
    edges = []
    for step in definition.walk_steps():
        parent = step_graph.parent_by_step_id.get(step.id)
        nodes.append(
            GraphNode(
                id=step.id,
                kind=step.kind,
                inside=parent.id if parent else None,
                skills=step.skills,
                condition=step.condition,
                for_each=step.for_each is not None,
                description=step.description,
            )
        )
        labels: tuple[EdgeLabel, ...] = ("yes", "no") if step.kind == "if" else ("",)
        for target, label in zip(step_graph.list_next_ids(step), labels, strict=True):
            edges.append(GraphEdge(source=step.id, target=target, label=label))
        if step.on_failure.fallback_to:
            edges.append(GraphEdge(source=step.id, target=step.on_failure.fallback_to, label="on failure"))
    return Graph(nodes=nodes, edges=edges)


def render_mermaid(definition: WorkflowDefinition) -> str:
    """Return the source of a Mermaid flowchart of `definition`."""
    renderer = _MermaidRenderer(StepGraph(definition))
    node_ids = renderer.node_ids
    lines = [f"start([start]) --> {node_ids[definition.steps[0].id]}"]
    lines += renderer.render_block(definition.steps, end_node="done([end])")
    for step in definition.walk_steps():
        if target := step.on_failure.fallback_to:
            max_retries = step.on_failure.max_retries
            label = "on failure, if approved" if max_retries is None else f"on failure, up to {max_retries}x"
            lines.append(f'{node_ids[step.id]} -.->|"{label}"| {node_ids[target]}')
    return "\n".join(["flowchart TD", *(f"  {line}" for line in lines)])


class _MermaidRenderer:
    def __init__(self, graph: StepGraph) -> None:
        self._graph = graph
        # Nodes are numbered, because step ids such as `class` and `style` are keywords in Mermaid.
        self.node_ids = {step_id: f"s{number}" for number, step_id in enumerate(graph.steps, 1)}

    def render_block(self, block: list[Step], end_node: str | None = None) -> Iterator[str]:
        """Yield the nodes of `block` and then its edges. An edge to the end of the block needs an `end_node`."""
        for step in block:
            yield from self._render_step(step)
        for step in block:
            arrows = ("-->|yes|", "-->|no|") if step.kind == "if" else ("-->",)
            for arrow, next_id in zip(arrows, self._graph.list_next_ids(step), strict=True):
                if target := self.node_ids[next_id] if next_id else end_node:
                    yield f"{self.node_ids[step.id]} {arrow} {target}"

    def _render_step(self, step: Step) -> Iterator[str]:
        """Yield one node, or for a group a subgraph."""
        has_items = step.for_each is not None
        label_lines = [
            step.id,
            f"if {step.condition}" if step.condition else "",
            " or else ".join(step.skills),
            "for each item" if has_items else _KIND_LABELS.get(step.kind, ""),
        ]
        label = "<br>".join(_escape_label(line) for line in label_lines if line)
        if step.kind not in ("parallel", "steps"):
            yield self.node_ids[step.id] + _MERMAID_SHAPES["for_each" if has_items else step.kind].format(label)
            return
        yield f'subgraph {self.node_ids[step.id]} ["{label}"]'
        for block in step.inner_blocks:
            yield from (f"  {line}" for line in self.render_block(block))
        yield "end"


def _escape_label(text: str) -> str:
    """Truncate `text` to one short line, and write Mermaid's special characters as entity codes."""
    line = " ".join(text.split())[:_MAX_LABEL_LENGTH]
    return re.sub(r"""["#&<>`%\\]""", lambda match: f"#{ord(match[0])};", line)
