"""Run jobs through a seeded series of faults, and account for each one: python -m benchmarks.chaos"""
