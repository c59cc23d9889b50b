"""Accepted jobs: queries, results, decisions, leases and periodic maintenance."""
