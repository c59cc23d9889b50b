"""Detect a program's language and apparent capabilities. This is a heuristic: the sandbox is what restricts it."""

import re
from collections.abc import Iterator

from skillq.catalog.bundle import Bundle

LANGUAGES = {".py": "python", ".sh": "shell", ".bash": "shell", ".js": "node", ".mjs": "node", ".cjs": "node"}

_MODULES_BY_CAPABILITY = {
    "network": {
        *("requests", "httpx", "aiohttp", "urllib.request", "urllib3", "http.client", "socket", "smtplib"),
        *("ftplib", "websockets", "boto3", "openai", "anthropic"),
    },
    "subprocesses": {"subprocess", "multiprocessing", "pty", "pexpect"},
    "dynamic code": {"importlib", "runpy", "pickle", "ctypes"},
}
# Each pattern begins with a literal word, which keeps the search fast.
_PATTERNS_BY_LANGUAGE = {
    "python": {
        "subprocesses": [rb"os\.(?:system|popen|exec\w+|spawn\w+|fork)\("],
        "dynamic code": [rb"eval(?<![\w.]eval)\(", rb"exec(?<![\w.]exec)\(", rb"__import__\("],
    },
    "shell": {
        "network": [rb"curl\s", rb"wget\s", rb"git (?:clone|fetch|pull|push)", rb"npm i", rb"pip3? install"],
        "subprocesses": [rb""],  # Every shell script starts processes.
        "dynamic code": [rb"eval\s"],
    },
    "node": {
        "network": [rb"fetch\(", rb"""https?['"]""", rb"axios"],
        "subprocesses": [rb"child_process"],
        "dynamic code": [rb"eval(?<![\w.]eval)\(", rb"new Function\("],
    },
}


def detect_language(name: str, content: bytes) -> str | None:
    """Return `python`, `shell` or `node` for a program, by the suffix of `name` or else the `#!` line of `content`."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    if dot:
        return LANGUAGES.get(f".{suffix.lower()}")
    shebang = re.match(rb"#!.*?\b(python|node|(?:ba|da)?sh)[\d.]*\b", content[:200])
    if shebang is None:
        return None
    return {b"python": "python", b"node": "node"}.get(shebang[1], "shell")


def detect_capabilities(bundle: Bundle, programs: list[str]) -> list[str]:
    """Return the capabilities that the files `programs` of `bundle` appear to use, sorted."""
    return sorted({capability for name in programs for capability in _scan_file(bundle, name)})


def _scan_file(bundle: Bundle, name: str) -> Iterator[str]:
    imported = set(bundle.imports.get(name, ()))
    imported |= {module.partition(".")[0] for module in imported}
    yield from (capability for capability, modules in _MODULES_BY_CAPABILITY.items() if modules & imported)
    content = bundle.files[name]
    for capability, patterns in _PATTERNS_BY_LANGUAGE[detect_language(name, content) or "python"].items():
        if any(re.search(pattern, content) for pattern in patterns):
            yield capability
