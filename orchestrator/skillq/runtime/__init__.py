"""Code that runs with a skill's own, in a sandbox or a function process.

It imports only the standard library, except in the Django modules, which no sandbox loads.
"""
