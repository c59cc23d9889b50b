import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def strip_tables(text):
    return re.sub(r"<!-- (\S+) -->\n.*?<!-- /\1 -->\n", "", text, flags=re.S)


def test_a_measurement_is_written_between_its_markers_and_nowhere_else(tmp_path):
    before = (ROOT / "docs" / "performance.md").read_text()
    (page := tmp_path / "page.md").write_text(before)
    arguments = [
        "--only",
        "targets: Sandboxed json/re/csv skill, p50",
        "--rounds",
        "1",
        "--seconds",
        "0.2",
        "--page",
        page,
    ]
    subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, check=True)

    after = page.read_text()
    _head, _rule, line = after.partition("<!-- targets -->")[2].partition("<!-- /targets -->")[0].strip().splitlines()
    _, peer, peer_figure, figure, ratio, worst, target, met = line.strip("| ").split(" | ")
    assert (peer, worst, target) == ("Celery + bwrap", ratio, "10x")
    assert abs(float(peer_figure) / float(figure) - float(ratio.removesuffix("x"))) < 0.2
    assert ratio == "10.0x" or (met == "yes") == (float(ratio.removesuffix("x")) > 10)
    assert "Measured with `--rounds 1 --seconds 0.2`" in after and strip_tables(after) == strip_tables(before)
