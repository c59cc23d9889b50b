"""Fixed limits. They are separate from models.py so that clients and the guest can import them cheaply."""

MB = 1 << 20
MAX_FILES = 1000
"""The maximum number of files that one execution returns."""
MAX_FILES_MB = 128
"""The maximum total size of the returned files that are held in memory."""
MAX_OPEN_FILES = 512
"""The maximum number of open file descriptors in each sandboxed process."""
BACKGROUND_GRACE_S = 0.5
"""How long a program's background processes may run after it exits, before they are killed."""
THREADS_PER_PROCESS = 4
"""An execution may run this many threads for each process of its `processes` limit."""
WORKING_DIRECTORY = "/job/work"
"""The path of the working directory inside a sandbox."""

STANDARD_STREAMS = ("stdin", "stdout", "stderr")
"""The names under /dev of the descriptors 0, 1 and 2."""
