"""Republishing unchanged files never changes a published version."""

from skillq.loaders.skill_collection import load_collection
from skillq.releases.publishing import publish_skills
from tests.harness import write_skill


def test_published_version_keeps_its_derived_input_schema(cluster):
    directory = write_skill(cluster.directory / "skills", "s", "def run(names: list[str]): ...", version="1.0")
    collection = load_collection([directory])
    collection.skills[0].manifest.input["properties"]["names"] = {"type": ["array"]}
    cluster.client.run_operation(publish_skills({str(directory.resolve()): collection}))
    assert [skill.change for skill in cluster.client.publish(directory).skills] == ["unchanged"]
    assert cluster.client.skill("s").input["properties"]["names"] == {"type": ["array"]}
