"""Run a program in isolation and under resource limits, and report how it ended.

There are three tiers of processes, so that an execution costs only one fork, which happens before its request arrives:

    fork server    runs inside bubblewrap, and has imported the heavy packages      (guest/fork_server.py)
    init process   PID 1 of one sandbox's namespaces; holds one program, read-only  (guest/init_process.py)
    job process    forked in advance, serves one request, and exits                 (guest/job_process.py)

The modules outside `guest` run on the host. The entry point is `SandboxPool` in pool.py. This module imports nothing,
because the guest imports it too.
"""
