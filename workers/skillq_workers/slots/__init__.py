"""The threads that claim and run jobs."""
