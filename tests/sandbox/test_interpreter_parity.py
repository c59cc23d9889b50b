"""A sandboxed Python program starts and ends as it does under `python script.py`."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.harness import write_files, write_skill

_, *_SECTIONS = re.split(r"(?m)^## (\w+)\n", Path(__file__).with_name("ordinary_programs.txt").read_text())
PROGRAMS = dict(zip(_SECTIONS[::2], _SECTIONS[1::2], strict=True))
STDIN = "one\ntwo\n"


@pytest.fixture(scope="module")
def skill_directory(shared_cluster):
    scripts = {f"scripts/{name}.py": source for name, source in PROGRAMS.items()}
    directory = write_skill(shared_cluster.directory / "skills", "parity", None, files=scripts)
    assert not shared_cluster.client.publish(directory).refused
    return directory


def read_output_files(client, result):
    return {file.name: client.job(result.job_id).read_file(file.name) for file in result.files}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_has_same_exit_code_streams_and_files_as_direct_run(client, skill_directory, tmp_path, name):
    write_files(tmp_path, {"stdin": STDIN})
    working_directory = tmp_path / "work"
    working_directory.mkdir()
    job = client.submit("parity", {"script": f"{name}.py", "stdin": STDIN})
    with (tmp_path / "stdin").open() as stdin:
        direct = subprocess.run(
            [sys.executable, skill_directory / "scripts" / f"{name}.py"],
            cwd=working_directory,
            env={"PATH": os.environ["PATH"], "LANG": "C.UTF-8"},
            stdin=stdin,
            capture_output=True,
            encoding="utf-8",
        )
    result = job.result(60)

    assert result.stderr == direct.stderr.replace(str(skill_directory), "/skill")
    assert result.stdout == direct.stdout
    assert result.exit_code == direct.returncode
    assert read_output_files(client, result) == {path.name: path.read_bytes() for path in working_directory.iterdir()}


def test_run_py_is_finalized_after_it_returns(client, shared_cluster, tmp_path):
    code = """
        import atexit, ctypes, pathlib, sys, threading, zipfile
        from concurrent.futures import ProcessPoolExecutor
        sys.stdout.reconfigure(encoding="utf-8")
        archive = zipfile.ZipFile("out.zip", "w")
        pool = ProcessPoolExecutor(2)
        def run():
            total = sum(pool.map(abs, [-1, -2]))
            archive.writestr("a.txt", "content")
            atexit.register(print, "cleanup")
            ctypes.CDLL(None).printf(b"from C")
            threading.Timer(0.1, pathlib.Path("late.txt").write_text, ["late"]).start()
            return total
    """
    result = client.run(shared_cluster.add_skill("parity-finalized", code))
    assert result.data == 3
    assert result.stdout == "cleanup\nfrom C"
    files = read_output_files(client, result)
    assert files["late.txt"] == b"late"
    assert zipfile.Path(write_files(tmp_path, files) / "out.zip", "a.txt").read_text() == "content"


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_run_py_passes_its_functions_to_child_processes(client, shared_cluster, start_method):
    code = """
        import multiprocessing
        def square(number):
            return number * number
        def run(start_method):
            with multiprocessing.get_context(start_method).Pool(1) as pool:
                return pool.map(square, [2, 3])
    """
    result = client.run(shared_cluster.add_skill("parity-pool", code), {"start_method": start_method})
    assert result.data == [4, 9], result
    assert result.stderr == ""
