"""A later attempt or a retry of a calling skill does not repeat an at-most-once call."""

import pytest

from tests.harness import wait_until

FUNCTIONS = """
import os, uuid
from pathlib import Path
import skillq

@skillq.skill(at_most_once=True)
def charge(reference: str) -> int:
    if reference == "declined" and not Path("fixed").exists():
        raise skillq.SkillError("DECLINED")
    with open("charges", "a") as file:
        print(reference, file=file)
    return len(Path("charges").read_text().split())

@skillq.skill(calls=["charge"])
def pay(reference: str) -> int:
    return skillq.call("charge", {"reference": reference})

def checkout(references: list[str], through: str = "charge") -> list[int]:
    receipts = [skillq.call(through, {"reference": reference or uuid.uuid4().hex}) for reference in references]
    if not Path("fixed").exists():
        raise skillq.SkillError("MAIL_DOWN", retryable=True)
    return receipts

skillq.skill(name="checkout", calls=["charge", "pay"])(checkout)
skillq.skill(name="checkout.retrying", calls=["charge"], retries=1, retry_delay_s=0.01)(checkout)
"""


@pytest.fixture
def checkout_cluster(cluster):
    cluster.write_config(functions=FUNCTIONS)
    cluster.server.client.config_set("appendfsync", "always")
    cluster.start_worker()
    yield cluster
    cluster.server.client.config_set("appendfsync", "everysec")


def count_charges(cluster):
    return len((cluster.directory / "charges").read_text().split())


@pytest.mark.parametrize("through", ["charge", "pay"])
def test_retries_reuse_the_results_of_at_most_once_calls(checkout_cluster, through):
    client = checkout_cluster.client
    job = client.submit("checkout", {"references": ["a", "a", "b"], "through": through})
    assert job.result().error.code == "MAIL_DOWN"
    second = job.retry()
    assert second.result().error.code == "MAIL_DOWN"
    (checkout_cluster.directory / "fixed").touch()
    client.retry_failed()
    assert client.job(second.info().retried_as).result().data == [1, 2, 3]
    assert count_charges(checkout_cluster) == 3


def test_retry_repeats_a_call_that_failed_without_effect(checkout_cluster):
    job = checkout_cluster.client.submit("checkout", {"references": ["a", "declined"]})
    assert job.result().error.code == "DECLINED"
    (checkout_cluster.directory / "fixed").touch()
    assert job.retry().result().data == [1, 2]


@pytest.mark.parametrize("skill", ["checkout", "checkout.retrying"])
def test_call_whose_input_differs_on_repetition_waits_for_approval(checkout_cluster, skill):
    job = checkout_cluster.client.submit(skill, {"references": [""]})
    if skill == "checkout":
        job.result()
        job = job.retry()
    (approval,) = wait_until(job.approvals)
    assert "may have run it already" in approval.question
    assert count_charges(checkout_cluster) == 1
    (checkout_cluster.directory / "fixed").touch()
    job.approve()
    assert job.result().data == [2]
