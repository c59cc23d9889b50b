"""Expose skills to a model as tools, and run its tool calls."""
