"""Local mode: the same Redis, worker and sandbox as in production, started on first use."""
