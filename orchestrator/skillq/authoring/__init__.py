"""Tools for skill authors: linting, and running a skill's samples as tests on a temporary stack."""
