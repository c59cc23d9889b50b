from pathlib import Path


def run() -> int:
    return Path("out").write_bytes(Path("in").read_bytes()[::-1])
