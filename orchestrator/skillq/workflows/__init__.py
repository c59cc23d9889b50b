"""Workflow execution: compute each next state of a run. `validation` checks a workflow before it is published."""
