"""Keyword and semantic ranking, and the currency of the index."""

import json

import hypothesis
import pytest
from hypothesis import strategies as st

import skillq
from skillq.catalog.manifest import Manifest
from skillq.search import embeddings
from skillq.search.index import SearchIndex


def make_manifest(name, description="", **fields):
    return Manifest(name=name, description=description, version="1", kind="typed", digest="", **fields)


def search_names(index, query, limit=20):
    return [hit.name for hit in index.search(query, limit)]


CATALOG = SearchIndex.from_manifests(
    [
        make_manifest("getWeatherForecast"),
        make_manifest("aliased", aliases=["hedgehog census"]),
        make_manifest("shown", examples=["Book me a table tonight"]),
        make_manifest(
            "typed",
            input={"properties": {"at": {"items": {"properties": {"iban": {"description": "The payee's number"}}}}}},
        ),
        make_manifest(
            "listed",
            "A photograph. It is not for tarot, e.g. cups. Do not use for:\n- zebras\n- giraffes\nCrops them.",
            not_for=["graph"],
        ),
        make_manifest("对账", "核对银行流水与账单"),
        make_manifest(
            "wary",
            "Reads letters. Not for scanned pages. Do NOT use for faxes.\n不适用于照片。",
            not_for=["translating poems"],
        ),
    ]
)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("FORECASTS for Oslo", ["getWeatherForecast"]),
        ("counting hedgehogs", ["aliased"]),
        ("booking tables", ["shown"]),
        ("ＩＢＡＮ of the payee", ["typed"]),
        ("帮我核对一下银行账单", ["对账"]),
        ("read a letter", ["wary"]),
        ("translating poems, scanned faxes, 照片", []),
        ("tarot cups zebras giraffes", []),
        ("photographs", ["listed"]),
        ("crop", ["listed"]),
        ("the of and", []),
    ],
)
def test_search_matches_every_text_field_except_exclusions(query, expected):
    assert search_names(CATALOG, query) == expected


def test_a_request_that_spans_two_domains_gets_candidates_from_both():
    invoice_skills = [
        make_manifest(f"invoice{index}", "Find unpaid overdue customer invoices", domain="finance")
        for index in range(8)
    ]
    unrelated_skills = [make_manifest(f"other{index}", "Something else", domain="misc") for index in range(200)]
    hits = SearchIndex.from_manifests(
        [
            *invoice_skills,
            *unrelated_skills,
            make_manifest("post", "Send a note or a greeting or a memo to a channel", domain="chat"),
        ]
    ).search("find unpaid overdue customer invoices to send to the channel", 5)
    assert hits.domains == ["finance", "chat"]
    assert len(hits) == 5


@hypothesis.given(st.text(st.characters()), st.integers(1, 8))
def test_any_query_returns_positive_scores_in_descending_order(query, limit):
    scores = [hit.score for hit in CATALOG.search(query, limit)]
    assert len(scores) <= limit
    assert scores == sorted(scores, reverse=True)
    assert all(score > 0 for score in scores)


def test_search_reflects_publishing_and_removal_immediately_and_applies_filters(shared_cluster, client_per_transport):
    def search_okapi_skills(**filters):
        return [hit.name for hit in client_per_transport.search("feed the okapi", **filters) if "okapi" in hit.name]

    assert search_okapi_skills() == []
    shared_cluster.add_skill("okapi.a", description="Feeds okapis", domain="zoo", tags=["Big Animals"])
    shared_cluster.add_workflow("okapi.b", "description: Waters okapis\nsteps: [{id: a, skill: work}]")
    assert search_okapi_skills() == ["okapi.a", "okapi.b"]
    assert search_okapi_skills(domains="ZOO") == search_okapi_skills(tags=["big-animals"]) == ["okapi.a"]
    assert (
        json.loads(
            shared_cluster.run_cli(
                "search", "feed", "okapis", "--limit", "1", "--json", **client_per_transport.environment
            ).stdout
        )[0]["domain"]
        == "zoo"
    )
    for name in ("okapi.a", "okapi.b"):
        shared_cluster.client.run_operation(shared_cluster.client.service.remove_skill(name))
    assert search_okapi_skills() == []


def test_semantic_search_finds_meaning_and_embeds_each_version_once(cluster, monkeypatch):
    cluster.add_skill("weather", description="Gives the forecast for a city")
    cluster.add_skill("translate", description="Turns text into another language")
    query = "Will I need an umbrella tomorrow?"
    assert cluster.client.search(query) == []
    embedded_names = []
    original_embed_skills = embeddings.Embedder.embed_skills
    monkeypatch.setattr(
        embeddings.Embedder,
        "embed_skills",
        lambda self, skills: (
            embedded_names.extend(manifest.name for manifest in skills) or original_embed_skills(self, skills)
        ),
    )
    monkeypatch.setenv("SKILLQ_SEARCH_MODEL", "default")
    for _ in range(2):
        with skillq.Client(cluster.url, prefix=cluster.prefix) as client:
            assert client.search(query)[0].name == "weather"
            cluster.add_skill("translate", description="Speaks French")
            assert client.search("say it in Spanish")[0].name == "translate"
    (key,) = cluster.server.client.keys(cluster.get_key("vectors:*"))
    assert sorted(embedded_names) == ["translate", "translate", "weather"]
    assert cluster.server.client.hlen(key) == 2

    completed = cluster.run_cli("search", query, SKILLQ_SEARCH_MODEL=str(cluster.directory))
    assert completed.returncode == 1
    assert "model.onnx" in completed.stderr
    assert "Traceback" not in completed.stderr
