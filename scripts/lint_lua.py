"""Run luacheck on every Redis script, assembled with its libraries exactly as it is sent to Redis."""

import subprocess
import sys
import tempfile
from pathlib import Path

from skillq.storage.script_loader import assemble_script, list_script_names

REDIS_GLOBALS = ("redis", "cjson", "cmsgpack", "struct", "bit", "KEYS", "ARGV")
# Assembly produces these: library variables that one script does not use, and whitespace where a comment was removed.
IGNORED_WARNINGS = ("211", "611")


def main() -> int:
    with tempfile.TemporaryDirectory() as directory:
        for name in list_script_names():
            _, source = assemble_script(name, "skillq:", 0)
            Path(directory, f"{name}.lua").write_text(source, "utf-8")
        options = ["--std", "lua51", "--quiet", "--codes", "--no-max-line-length"]
        options += ["--read-globals", *REDIS_GLOBALS, "--ignore", *IGNORED_WARNINGS]
        return subprocess.run(["luacheck", ".", *options], cwd=directory).returncode


if __name__ == "__main__":
    sys.exit(main())
