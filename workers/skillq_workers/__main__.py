"""Run Celery's command line with skillq's application, ignoring the user's own CELERY_* variables."""

import os
import sys
import warnings

for name in [name for name in os.environ if name.startswith("CELERY_")]:
    os.environ[f"SKILLQ_HIDDEN_{name}"] = os.environ.pop(name)  # fork_server_handle.py restores them for functions.

from celery.bin.celery import celery  # noqa: E402 - Celery must not see those variables
from celery.exceptions import SecurityWarning  # noqa: E402

# Celery warns about pickle and about tasks that run as root. skillq uses no pickle, and sandboxes never run as root.
warnings.simplefilter("ignore", SecurityWarning)
warnings.filterwarnings("ignore", r"\s*In Celery 5.1 we introduced")  # About late acknowledgements, which are unused.
# Workers coordinate through Redis scripts, so they do not need Celery's worker-to-worker messages.
worker_options = ["--without-gossip", "--without-mingle"] if sys.argv[1:2] == ["worker"] else []
celery(["--quiet", "--app", "skillq_workers:app", *sys.argv[1:], *worker_options], prog_name="celery")
