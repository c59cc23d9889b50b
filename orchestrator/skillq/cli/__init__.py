"""The `skillq` command. It translates arguments to client calls, and is the only package that prints or exits."""
