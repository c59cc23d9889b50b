"""Publishing reads file names as UTF-8, whatever the locale."""

import json
import shutil

import pytest

from skillq.loaders.skill_collection import load_collection
from tests.harness import write_files

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0"}
FILES = {
    "报告/SKILL.md": "---\nname: report\ndescription: 生成报告\n---\n",
    "报告/脚本/运行.py": "print(1)",
    "报告/资料/模板.txt": "x",
    "报告/.env": "",
}


@pytest.mark.parametrize("source", ["configured", "directory", "zip"])
def test_publish_in_an_ascii_locale_keeps_non_ascii_names(cluster, source):
    directory = write_files(cluster.directory / "技能", FILES)
    (cluster.directory / "skillq.toml").write_text('skills = ["技能"]', "utf-8")
    archive = shutil.make_archive(str(directory), "zip", directory)
    arguments = {"configured": [], "directory": [str(directory)], "zip": [archive]}[source]
    process = cluster.run_cli("publish", *arguments, "--json", **ASCII_LOCALE)
    assert process.returncode == 0, process.stderr
    (warning,) = json.loads(process.stdout)["warnings"]
    assert warning["path"].endswith(("技能/报告/.env", "技能.zip/报告/.env"))
    published = cluster.client.skill("report")
    assert published.scripts == ["脚本/运行.py"]
    assert published.digest == load_collection([directory]).skills[0].manifest.digest
    assert cluster.run_cli("publish", *arguments, **ASCII_LOCALE).returncode == 0
