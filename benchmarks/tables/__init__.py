"""The tables of docs/performance.md, in the order in which they are measured."""

from benchmarks.rows import Table
from benchmarks.tables import additional_cases, backlog, capacity, inputs, targets

TABLES: list[Table] = [
    targets.TARGETS,
    additional_cases.ADDITIONAL_CASES,
    additional_cases.RECORDING,
    inputs.INPUTS,
    backlog.BACKLOG,
    capacity.WORKERS,
    capacity.REDIS,
    capacity.FAN_OUT,
]
