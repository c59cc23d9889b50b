"""The parts of running a job that all runners share."""
