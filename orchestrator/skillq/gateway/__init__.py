"""Job submission: choose the version, authorize the caller, validate the input, and create the jobs."""
