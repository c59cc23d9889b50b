"""Convert CRLF line endings where the shell or the kernel would take the carriage return as part of a word."""

import codecs
import posixpath
import re
from collections.abc import Mapping

from skillq.loaders import capability_scan

_SOURCE_COMMAND = re.compile(rb"""(?m)(?:^|[\s;&|(])(?:source|\.)[ \t]+.*?([\w.-]+)["']?[ \t]*(?:[;&|#].*)?\r?$""")
# The first operand of a shell, as in `bash -e scripts/build`, `sh < build` or `["bash", "scripts/build"]`.
_SHELL_COMMAND = re.compile(
    rb"""(?<![\w.-])(?:ba|da|z|k)?sh["',]*[ \t]+(?:["']?-\w+["',]*[ \t]+)*(?:<[ \t]*)?"""
    rb"""(?:\$\([^()\n]{0,200}\)|[^\s;&|(),]){0,300}?([\w.-]+)["']?(?=[\s;&|),\]]|\Z)"""
)
# A path in command position, as in `./scripts/build`. The shell itself runs a text file that has no `#!` line.
_PATH_COMMAND = re.compile(
    rb"""(?m)(?:^(?<!\\\n)(?<!\\\r\n)|[;&|]|\b(?:then|do|else|exec)[ \t])[ \t]{0,80}"""
    rb"""(?:\$\([^()\n]{0,200}\)|[^\s;&|()=<>#]){0,300}/([\w-]+)["']?(?=[\s;&|)]|\Z)"""
)


def normalize_line_endings(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return `files` with LF in every file that a shell reads as commands, and in every `#!` line."""
    shell_scripts = find_shell_scripts(files)
    normalized = dict(files)
    for name, content in files.items():
        if name in shell_scripts:
            if b"\0" not in content:  # A self-extracting script has a binary payload.
                normalized[name] = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        elif content.startswith(b"#!"):
            normalized[name] = re.sub(rb"\A(.*)\r\n", rb"\1\n", content)
    return normalized


def find_shell_scripts(files: Mapping[str, bytes]) -> set[str]:
    """Return the names of the shell scripts, and of the files that any program sources or passes to a shell."""
    languages = {name: capability_scan.detect_language(name, content) for name, content in files.items()}
    shell_scripts = {name for name, language in languages.items() if language == "shell"}
    unknown_names = {name for name in files if languages[name] is None}
    pending = [name for name, language in languages.items() if language is not None]
    while pending:
        name = pending.pop()
        patterns = (_SHELL_COMMAND, _SOURCE_COMMAND, _PATH_COMMAND) if name in shell_scripts else (_SHELL_COMMAND,)
        base_names = {match.decode() for pattern in patterns for match in pattern.findall(files[name])}
        new_scripts = {other for other in unknown_names if posixpath.basename(other) in base_names}
        unknown_names -= new_scripts
        shell_scripts |= new_scripts
        pending += new_scripts
    return shell_scripts
