"""Statistics, traces, replays and tuning, computed from finished jobs."""
