"""The benchmark's function skills. BENCH_DOMAINS is the number of extra domains, each with its own `add`."""

import os
import time
from typing import Any

import skillq


@skillq.skill(name="bench.add")
def add_numbers(a: int, b: int) -> int:
    return a + b


@skillq.skill(name="bench.total")
def sum_numbers(numbers: list[int]) -> int:
    return sum(numbers)


@skillq.skill(name="bench.echo")
def echo_records(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return records


@skillq.skill(name="bench.sleep")
def sleep_for(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


for n in range(int(os.environ.get("BENCH_DOMAINS", 0))):

    @skillq.skill(name=f"bench.add{n}", domain=f"d{n}")
    def add_elsewhere(a: int, b: int) -> int:
        return a + b

    globals()[f"add{n}"] = add_elsewhere
