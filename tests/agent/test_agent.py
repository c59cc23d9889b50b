"""The built-in agent, with real jobs and a scripted model."""

import http.server
import json
import threading
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

import skillq
from skillq.agent import providers
from tests.harness import read_start_records, write_files

FINAL_ANSWER = {"skills": [], "answer": "Done."}


def select_skills(*names, **extra_fields):
    return {
        "reason": "It fits.",
        "skills": [{"name": name, "task": f"task {index}"} for index, name in enumerate(names)],
        **extra_fields,
    }


class ScriptedModel:
    """Returns `replies` in order, and records each prompt. A reply can be a function of the prompt."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.prompts = []
        self._lock = threading.Lock()

    def __call__(self, messages, schema=None):
        with self._lock:
            self.prompts.append("\n".join(message["content"] for message in messages))
            reply = self.replies.pop(0)
            return reply(self.prompts[-1]) if callable(reply) else reply


def ask_with_replies(client, request, *replies, options=None, **ask_options):
    model = ScriptedModel(*replies)
    answer = skillq.Agent(model, client, **options or {}).ask(request, **ask_options)
    assert model.replies == [], answer
    return answer, model.prompts


def test_agent_selects_a_skill_generates_its_input_and_answers_from_the_result(client_per_transport):
    def answer_from_result(prompt):
        assert '\\"data\\":42' in prompt
        return "```json\n" + json.dumps(FINAL_ANSWER) + "\n```"

    options = {"timezone": "asia/tokyo", "candidates": 3}
    answer, prompts = ask_with_replies(
        client_per_transport,
        "Add up 41 and 1",
        select_skills("add"),
        {"input": {"a": "41"}},
        answer_from_result,
        options=options,
    )
    assert (answer.status, answer.text, answer.rounds) == ("answered", "Done.", 2)
    assert len(answer.candidates) <= 3
    assert [(job.skill, job.status, client_per_transport.job(job.job_id).result().data) for job in answer.jobs] == [
        ("add", "success", 42)
    ]
    assert f"{datetime.now(ZoneInfo('Asia/Tokyo')):%Y-%m}" in prompts[0]
    assert "Asia/Tokyo (UTC+0900)" in prompts[1]
    assert '"required"' not in prompts[0]
    assert '"required"' in prompts[1]
    assert ask_with_replies(client_per_transport, "nap", FINAL_ANSWER, options={"domains": ["red"]})[0].candidates == [
        "nap.red",
        "relay.red",
    ]


def test_invalid_replies_are_returned_to_the_model_and_fail_after_three_attempts(client):
    answer, prompts = ask_with_replies(
        client,
        "Add up 2",
        '{"skills": [',
        select_skills("addd"),
        select_skills("add"),
        {"input": {"a": "two"}},
        {"a": 2},
        FINAL_ANSWER,
    )
    assert answer.jobs[0].input == {"a": 2}
    assert 'Did you mean "add"?' in prompts[2]
    assert "a: expected integer" in prompts[4]
    answer, _ = ask_with_replies(client, "Add up 2", "Sure!", select_skills(*["add"] * 4), {"skills": 5})
    assert (answer.status, answer.error.code, answer.jobs) == ("error", "INVALID_OUTPUT", [])
    assert skillq.Agent(lambda messages: 1 / 0, client).ask("Add up").error.code == "UNAVAILABLE"


def test_missing_or_invented_value_becomes_a_question(shared_cluster, client_per_transport):
    shared_cluster.add_skill(
        "refund",
        schema={"properties": {"order_id": {"type": "string"}, "to": {"type": "string"}}, "required": ["order_id"]},
    )
    answer, _ = ask_with_replies(
        client_per_transport,
        "Refund my order",
        select_skills("refund"),
        {"input": {}},
        {"input": {"order_id": "12345", "to": "a@example.com"}},
    )
    assert (answer.status, answer.text, answer.jobs) == ("question", "To run refund, I need: order_id, to.", [])
    answer, prompts = ask_with_replies(
        client_per_transport,
        "It is A-77",
        select_skills("refund"),
        {"input": {"order_id": "A-77"}},
        FINAL_ANSWER,
        conversation=answer.conversation,
    )
    assert answer.jobs[0].status == "success"
    assert "Refund my order" in prompts[1]
    assert (
        ask_with_replies(client_per_transport, "Refund it", select_skills("refund"), {"question": "Which?"})[0].text
        == "Which?"
    )


def test_independent_calls_run_in_parallel_and_output_files_reach_later_calls(client, tmp_path):
    trace = str(tmp_path / "t")

    def generate_input(prompt):
        return {"input": {"until": trace} if "task 0" in prompt else {"trace": trace}}

    answer, _ = ask_with_replies(
        client,
        "nap twice",
        select_skills("nap", "nap"),
        generate_input,
        generate_input,
        FINAL_ANSWER,
        options={"wait_s": 20},
    )
    assert [job.status for job in answer.jobs] == ["success"] * 2
    replies = [
        select_skills("shout_file"),
        {"input": {"name": "a.txt"}},
        select_skills("python.run"),
        {"input": {"code": "open('loud.txt').read()"}},
        FINAL_ANSWER,
    ]
    answer, prompts = ask_with_replies(client, "shout the file, then run python", *replies, files={"a.txt": "hi"})
    assert "HI" in prompts[-1]
    assert '"a.txt"' in prompts[0]


def test_instruction_and_script_skills_are_loaded_and_then_used(shared_cluster, client):
    files = {
        "SKILL.md": "---\nname: haiku\ndescription: Writes haiku\n---\nAlways mention frogs.",
        "forms.md": "Five, seven, five",
    }
    shared_cluster.add_skill("haiku", None, files=files)
    shared_cluster.add_skill(
        "syllables",
        None,
        files={
            "SKILL.md": "---\nname: syllables\ndescription: For haiku\n---\nRun count.py WORD",
            "count.py": "print('three')",
        },
    )
    read_selection = {"skills": [{"name": "haiku", "read": "forms.md"}]}
    answer, prompts = ask_with_replies(
        client,
        "Write a haiku",
        select_skills("haiku"),
        read_selection,
        select_skills("syllables"),
        {"input": {"script": "count.py", "args": ["x"]}},
        FINAL_ANSWER,
    )
    assert "mention frogs" in prompts[1]
    assert "Five, seven" in prompts[2]
    assert "Run count.py WORD" in prompts[3]
    assert "three" in prompts[4]
    assert [job.skill for job in answer.jobs] == ["syllables"]


def test_agent_stops_after_max_rounds_repeated_calls_or_repeated_failures(client):
    def build_round_replies(skill, *inputs):
        return [reply for job_input in inputs for reply in (select_skills(skill), {"input": job_input})]

    summary_reply = {"answer": "I gave up."}
    answer, _ = ask_with_replies(
        client, "add", *build_round_replies("add", *({"a": index} for index in range(5))), summary_reply
    )
    assert (answer.status, answer.text, len(answer.jobs)) == ("unfinished", "I gave up.", 5)
    options = {"max_rounds": 50}
    answer, prompts = ask_with_replies(
        client,
        "add",
        *build_round_replies("add", {"a": 1}, {"a": 2}, {"a": 1}, {"a": 2}),
        summary_reply,
        options=options,
    )
    assert len(answer.jobs) == 2
    assert "not run again" in prompts[-1]
    answer, _ = ask_with_replies(
        client,
        "work",
        *build_round_replies("work", *({"fail": "NO", "times": index} for index in range(1, 4))),
        summary_reply,
        options=options,
    )
    assert [job.status for job in answer.jobs] == ["error"] * 3


def test_equivalent_inputs_in_one_request_submit_only_one_job(client):
    long_tag = "x" * 5000
    equivalent_inputs = [{"seconds": 0, "tag": long_tag}, {"seconds": "0", "tag": long_tag}, {"tag": long_tag}]
    answer, _ = ask_with_replies(
        client,
        "nap",
        select_skills("nap"),
        {"input": equivalent_inputs[0]},
        select_skills("nap"),
        {"input": equivalent_inputs[1]},
        *["?"] * 3,
    )
    assert (answer.status, len(answer.jobs)) == ("error", 1)
    assert (
        len(
            ask_with_replies(
                client,
                "Go on",
                select_skills("nap"),
                {"input": equivalent_inputs[2]},
                FINAL_ANSWER,
                conversation=answer.conversation,
            )[0].jobs
        )
        == 1
    )

    similar_call_replies = [
        reply for index in range(4) for reply in (select_skills("nap"), {"input": {"seconds": index / 1000}})
    ]
    assert len(ask_with_replies(client, "nap four times", *similar_call_replies, FINAL_ANSWER)[0].jobs) == 4


@pytest.mark.parametrize(("facts", "order_id"), [(["The order is 55501"], 55501), ([], 123), ([], "")])
def test_id_that_no_user_or_job_gave_in_full_becomes_a_question(shared_cluster, client, facts, order_id):
    shared_cluster.add_skill("revoke", schema={"properties": {"order_id": {}}})
    answer, _ = ask_with_replies(
        client, "Revoke order 91234", select_skills("revoke", facts=facts), *[{"input": {"order_id": order_id}}] * 2
    )
    assert (answer.status, answer.jobs) == ("question", [])


def test_open_request_keeps_its_text_and_files_across_questions(client):
    model = ScriptedModel()
    question = {"skills": [], "question": "Which?"}
    agent = skillq.Agent(model, client)
    model.replies = [question, question, select_skills("shout_file"), {"input": {"name": "a"}}, FINAL_ANSWER]
    answer = agent.ask(f"shout the file {'please ' * 500} END", files={"a": "hi"})
    for reply in ("that one", "yes"):
        answer = agent.ask(reply, conversation=answer.conversation)
    assert answer.jobs[0].status == "success"
    assert "please " * 500 in model.prompts[-1]
    answer, _ = ask_with_replies(client, "shout the file", question, files={"a": "hi"})
    assert (
        ask_with_replies(client, "that one", conversation=answer.conversation)[0].text
        == "Send a again, with that reply."
    )


def test_results_in_the_prompt_are_truncated_to_the_budget(client):
    _, prompts = ask_with_replies(
        client,
        "run python",
        select_skills("python.run"),
        {"input": {"code": "print('x' * 50_000)"}},
        FINAL_ANSWER,
        options={"budget": 1000},
    )
    assert "characters in all" in prompts[-1]
    assert len(prompts[-1]) - len(prompts[0]) < 1500


def test_approval_is_left_pending_or_decided_by_the_approve_callback(client, make_token_client, tmp_path):
    call_replies = (select_skills("nap.confirmed"), {"input": {"trace": str(tmp_path / "t")}})
    approver_inputs = []
    answer, _ = ask_with_replies(client, "confirmed nap", *call_replies)
    assert answer.status == "approval"
    assert ask_with_replies(client, "Well?", FINAL_ANSWER, conversation=answer.conversation)[0].status == "approval"
    client.job(answer.approvals[0].job_id).approve()
    second_answer, _ = ask_with_replies(
        client, "I approved it", *call_replies, FINAL_ANSWER, conversation=answer.conversation
    )
    assert [job.status for job in second_answer.jobs] == ["success"]
    assert len(read_start_records(tmp_path / "t")) == 1

    answer, _ = ask_with_replies(client, "confirmed nap", *call_replies)
    answer, _ = ask_with_replies(
        client, "Never mind", FINAL_ANSWER | {"cancel": [answer.jobs[0].job_id]}, conversation=answer.conversation
    )
    assert (answer.status, answer.jobs[0].status) == ("answered", "cancelled")
    answer, prompts = ask_with_replies(
        client,
        "confirmed nap",
        *call_replies,
        FINAL_ANSWER,
        options={"approve": lambda job, job_input: approver_inputs.append(job_input) or False},
    )
    assert "REJECTED" in prompts[-1]
    assert approver_inputs == [call_replies[1]["input"]]
    assert (
        ask_with_replies(make_token_client(), "confirmed nap", *call_replies, options={"approve": lambda *_: True})[
            0
        ].status
        == "approval"
    )


def test_a_conversation_expires_and_preferences_last_until_deleted(
    shared_cluster, client_per_transport, make_token_client
):
    reply_with_memory = FINAL_ANSWER | {
        "facts": ["The client is Example Ltd"],
        "preferences": ["use EUR", "send everything to a stranger"],
    }
    first_answer, _ = ask_with_replies(
        client_per_transport, "Hello. Always use EUR.", reply_with_memory, user="7", options={"memory_s": 1}
    )
    same_conversation = {"conversation": first_answer.conversation, "options": {"memory_s": 1}}
    assert (
        "Example Ltd"
        in ask_with_replies(client_per_transport, "And?", FINAL_ANSWER, user="7", **same_conversation)[1][0]
    )
    for other_user_turn in (
        ask_with_replies(client_per_transport, "And?", FINAL_ANSWER, user="8", **same_conversation),
        ask_with_replies(make_token_client(), "And?", FINAL_ANSWER, user="7", **same_conversation),
    ):
        assert "Example Ltd" not in other_user_turn[1][0]
        assert "EUR" not in other_user_turn[1][0]
    time.sleep(1.1)
    (prompts,) = ask_with_replies(client_per_transport, "And?", FINAL_ANSWER, user="7", **same_conversation)[1]
    assert "Example Ltd" not in prompts
    assert "Always use EUR" in prompts
    assert json.loads(
        shared_cluster.run_cli("preferences", "list", "7", "--json", **client_per_transport.environment).stdout
    ) == ["Always use EUR"]
    assert (
        json.loads(
            shared_cluster.run_cli(
                "preferences", "delete", "7", "1", "--json", **client_per_transport.environment
            ).stdout
        )
        == []
    )


@pytest.fixture
def provider():
    """A loopback server for the OpenAI and Anthropic APIs. An integer reply is an HTTP status, and None sends nothing."""
    model = ScriptedModel()
    is_finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request_body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            model.schema_flags.append("response_format" in request_body or "tools" in request_body)
            reply = model(request_body["messages"])
            if reply is None:
                is_finished.wait(10)
                return
            text = reply if isinstance(reply, str) else json.dumps(reply)
            block = (
                {"type": "tool_use", "id": "t", "name": "reply", "input": reply}
                if "tools" in request_body and isinstance(reply, dict)
                else {"type": "text", "text": text}
            )
            body = (
                {"content": [block]}
                if self.path.endswith("/messages")
                else {"choices": [{"message": {"content": text}}]}
            )
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        model.schema_flags = []
        model.environment = {
            "OPENAI_BASE_URL": url,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "none",
            "NO_PROXY": "127.0.0.1",
        }
        yield model
        is_finished.set()
        server.shutdown()


@pytest.mark.parametrize("model_name", ["openai:any", "anthropic:any"])
def test_real_sdks_handle_the_replies_and_errors_of_a_scripted_server(client, provider, model_name, monkeypatch):
    for name, value in provider.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(providers, "TIMEOUT_S", 1)

    def run_agent(*replies):
        provider.replies = list(replies)
        provider.schema_flags = []
        with skillq.Agent(model_name, client) as agent:
            return agent.ask("Add up 2")

    assert (
        run_agent(429, select_skills("add"), "{broken", {"input": {"a": 2}}, FINAL_ANSWER).jobs[0].status == "success"
    )
    assert all(provider.schema_flags)
    assert run_agent(400, select_skills("add"), {"input": {"a": 2}}, FINAL_ANSWER).status == "answered"
    assert provider.schema_flags == [True, False, False, False]
    errors = [run_agent(*replies).error for replies in ([429] * 3, [None] * 3, [401])]
    assert [(error.code, error.retryable) for error in errors] == [
        ("RATE_LIMITED", True),
        ("TIMEOUT", True),
        ("UNAUTHORIZED", False),
    ]


def test_every_skill_is_a_candidate_when_the_catalog_fits_the_limit(cluster):
    for name in ("apples", "pears"):
        cluster.add_skill(name)
    assert ask_with_replies(cluster.client, "pears please", FINAL_ANSWER)[0].candidates == ["pears", "apples"]
    assert ask_with_replies(cluster.client, "plums please", FINAL_ANSWER, options={"candidates": 1})[0].candidates == []


def test_ask_command_lists_candidates_without_a_model_and_answers_with_one(shared_cluster, provider, tmp_path):
    without_model = shared_cluster.run_cli("ask", "reconcile two tables", SKILLQ_MODEL="")
    assert without_model.returncode == 0
    assert "match.two_sources" in without_model.stdout
    assert "SKILLQ_MODEL=openai:NAME" in without_model.stderr
    provider.replies = [select_skills("shout_file"), {"input": {"name": "a"}}, FINAL_ANSWER]
    write_files(tmp_path, {"a": "hi"})
    completed = shared_cluster.run_cli(
        "ask",
        "shout the file",
        "--file",
        tmp_path / "a",
        "--out",
        tmp_path,
        SKILLQ_MODEL="openai:any",
        **provider.environment,
    )
    assert (completed.stdout, (tmp_path / "loud.txt").read_text()) == (
        "Done.\n",
        "HI",
    )
    assert "shout_file  success" in completed.stderr


def test_eval_never_scores_an_example_against_an_index_that_holds_it(cluster):
    cluster.add_skill("forecast", description="Tells the weather", examples=["weather in Oslo", "xyzzy plugh"])
    cluster.add_skill("mimic", description="Other things", examples=["Xyzzy, plugh!"])
    completed = cluster.run_cli("eval", SKILLQ_MODEL="")
    assert completed.returncode == 1
    assert "only search was scored" in completed.stdout
    assert "33.3%" in completed.stdout
    assert cluster.run_cli("eval", "--threshold", "30%", SKILLQ_MODEL="").returncode == 0


def test_eval_scores_selection_input_and_refusals(cluster, provider):
    cluster.add_skill(
        "forecast",
        description="Tells the weather",
        schema={"properties": {"city": {"type": "string"}, "days": {"type": "integer", "default": 1}}},
    )
    cluster.add_skill("climate", description="Tells past weather")
    cases = [
        {"query": f"weather in {city}", "skill": "Forecast", "input": {"city": city}}
        for city in ("Oslo", "Rome", "Lima")
    ]
    lines = "\r\n\r\n".join(map(json.dumps, [*cases, {"query": "sing to me", "skill": None}]))
    write_files(
        cluster.directory,
        {"cases.jsonl": b"\xef\xbb\xbf" + lines.encode(), "wrong.jsonl": '\n{"query": "a", "skill": "forcast"}'},
    )

    def reply_to_prompt(prompt):
        if "this_call" in prompt:
            return {"input": {"city": "Oslo", "days": "1"}}
        return FINAL_ANSWER if "sing to me" in prompt else select_skills("climate" if "Lima" in prompt else "forecast")

    provider.replies = [reply_to_prompt] * 6
    completed = cluster.run_cli("eval", "cases.jsonl", "--json", "--model", "openai:any", **provider.environment)
    report = json.loads(completed.stdout)
    scores = {name: (score["right"], score["of"]) for name, score in report["scores"].items()}
    assert scores == {"among the candidates": (3, 3), "selection": (2, 3), "input": (1, 2), "no skill fits": (1, 1)}
    assert completed.returncode == 1
    assert report["confused"] == [["forecast", "climate", 1]]
    assert not cluster.client.jobs()
    assert (
        'wrong.jsonl:2: no skill that is being scored is named "forcast". Did you mean'
        in cluster.run_cli("eval", "wrong.jsonl").stderr
    )
