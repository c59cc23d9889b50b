"""Periodic background tasks that every worker performs."""
