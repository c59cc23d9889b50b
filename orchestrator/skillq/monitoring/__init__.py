"""The cluster's status: backlogs, workers and stalled jobs, for the CLI, the console and Prometheus."""
