"""Run the operator's `@skill` functions in processes other than the worker's own.

    worker ─► fork server       imports the modules once, and forks a subreaper on request    (fork_server.py)
              subreaper         kills its child's process tree on request or if the worker dies (subreaper.py)
              function process  runs jobs one at a time, or async jobs concurrently
                                (function_process.py, async_function_process.py)

In the worker, batch_runner.py drives the function process of a slot, and async_runner.py drives a concurrent one.
protocol.py defines their messages.
"""
