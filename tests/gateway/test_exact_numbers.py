"""A number that a float cannot hold is not rounded on its way from a tool call or an HTTP body to a function."""

import httpx2

from skillq.llm_tools import execution

FUNCTIONS = """
import decimal, skillq
@skillq.skill
def quote(price: decimal.Decimal):
    return str(price)
"""
INPUT = '{"price": 12345678901234567.89}'


def test_tool_calls_and_http_bodies_reject_a_long_decimal(cluster):
    cluster.write_config(functions=FUNCTIONS)
    cluster.start_worker()
    client = cluster.client
    for skills, call in (
        (["quote"], execution.ToolCall("quote", INPUT)),
        ([], execution.ToolCall("run_skill", f'{{"name": "quote", "input": {INPUT}}}')),
    ):
        (tool_result,) = client.run_operation(
            execution.run_tool_calls(client.service, client.tools(skills), [call], None, 30)
        )
        assert tool_result.value["error"]["details"]["problems"][0]["path"] == "price"
    headers = {"Authorization": f"Bearer {cluster.create_token()}"}
    with httpx2.Client(base_url=cluster.start_server(), headers=headers, trust_env=False) as http:
        job = http.post("/v1/jobs", content=f'{{"skill": "quote", "input": {INPUT}}}')
        schedule = http.put("/v1/schedules/a", content=f'{{"skill": "quote", "cron": "@yearly", "input": {INPUT}}}')
    for response in (job, schedule):
        assert response.json()["error"]["details"]["problems"][0]["path"] == "price"
