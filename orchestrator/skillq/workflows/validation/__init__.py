"""Checks that run when a workflow or one of its skills is published."""
