"""The benchmark workloads: calls with their expected results."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tests.harness import write_skill

SKILLS = Path(__file__).parent / "skills"
STEPS = 40
SPREAD = 200


class Call(NamedTuple):
    skill: str
    job_input: dict[str, Any]
    expected: Any
    domain: str = ""


CallFactory = Callable[[int], Call]
"""Returns the nth call."""


def build_csv(rows: int) -> str:
    return "region,amount\n" + "".join(f"r{n % 3},{n}\n" for n in range(rows))


SMALL, LARGE = build_csv(20), build_csv(20_000)


def make_add_call(n: int) -> Call:
    return Call("bench.add", {"a": n, "b": 1}, n + 1)


def make_light_call(_: int) -> Call:
    return Call("bench.light", {"table": SMALL}, {"total": 190, "first": '{"region": "r0", "amount": "0"}'})


def make_light_large_call(n: int) -> Call:
    return Call("bench.light", {"table": LARGE}, make_light_call(n).expected | {"total": 199_990_000})


def make_pandas_call(_: int) -> Call:
    return Call("bench.pandas", {"table": SMALL}, {"total": 190})


def make_script_call(_: int) -> Call:
    job_input = {"script": "scripts/total.py", "args": ["--column", "amount"], "stdin": SMALL}
    return Call("bench.script", job_input, {"total": 190})


def make_sequence_call(_: int) -> Call:
    return Call("sequence", {}, STEPS)


def make_fan_out_call(items: int) -> Call:
    return Call("fan_out", {"items": list(range(items))}, items * (items + 1) // 2)


def make_sleep_call(seconds: float) -> CallFactory:
    return lambda _: Call("bench.sleep", {"seconds": seconds}, seconds)


def make_echo_call(size: int) -> CallFactory:
    """Records of about 100 bytes, different in each call."""

    def make_call(_: int) -> Call:
        records = [{"id": n, "price": n / 4, "note": secrets.token_hex(29)} for n in range(size // 100)]
        return Call("bench.echo", {"records": records}, records)

    return make_call


def make_domain_calls(count: int) -> CallFactory:
    return lambda n: make_add_call(n)._replace(skill=f"bench.add{n % count}", domain=f"d{n % count}")


def make_spread_call(n: int) -> Call:
    return make_light_call(n)._replace(skill=f"bench.light{n % SPREAD}")


def write_copies(library: Path, count: int) -> Path:
    """Write `count` copies of the light skill to `library`, each with a distinct name and code."""
    code = (SKILLS / "bench.light" / "run.py").read_text()
    for n in range(count):
        write_skill(library, f"bench.light{n}", f"{code}\nNUMBER = {n}\n")
    return library
