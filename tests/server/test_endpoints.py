"""The endpoint declarations and the bodies that are derived from the job options."""

import pytest

from skillq.api import endpoints, messages
from skillq.gateway.submit_options import BatchOptions, JobOptions
from skillq.server.app import ALL_ENDPOINTS
from skillq.server.routing import HttpRoute


def test_operation_ids_and_routes_are_unique():
    assert len({endpoint.operation_id for endpoint in ALL_ENDPOINTS}) == len(ALL_ENDPOINTS)
    assert len({(endpoint.method, endpoint.path) for endpoint in ALL_ENDPOINTS}) == len(ALL_ENDPOINTS)


def test_an_endpoint_without_an_operation_or_a_handler_fails_at_startup():
    with pytest.raises(TypeError, match="either an operation or a handler"):
        HttpRoute(endpoints.SUBMIT_JOB, handler=None)


def test_the_submit_bodies_have_a_field_for_every_option():
    assert set(JobOptions.__annotations__) <= set(messages.SubmitJobBody.__struct_fields__)
    assert set(BatchOptions.__annotations__) <= set(messages.SubmitBatchBody.__struct_fields__)
