"""Every runner's results are masked, and masking damages no other data."""

import bz2
import contextlib
import gzip
import hashlib
import io
import json
import lzma
import random
import sqlite3
import zipfile

import numpy
import openpyxl
import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from skillq.errors import SkillqError
from skillq.gateway.masking import ValueMasker
from skillq_workers.execution import secret_masking
from tests.harness import Cluster

TOKEN = "sk-live-0123456789abcdefXYZ"
SECRETS = {"TOKEN": TOKEN, "DB_PORT": "5432", "DB_USER": "admin"}
BODY = """
import os, time, zipfile, skillq

def leak(mode=""):
    token, directory = os.environ["TOKEN"], skillq.current_job().workdir
    if mode == "short":
        return {"id": 154321, "role": "administrator", "url": "admin@db:5432", "port": 5432, "ratio": 0.5432}
    if mode == "truncated":
        raise ValueError("x" * 3970 + token)
    skillq.progress(message=f"using {token}")
    time.sleep(0.45)
    with open(f"{directory}/{token}.txt", "w") as file:
        file.write(f"key={token}")
    with zipfile.ZipFile(f"{directory}/large.zip", "w") as archive:
        archive.writestr("padding", bytes(2 << 20))
        archive.writestr("key", token * 3, zipfile.ZIP_DEFLATED)
    if mode == "fail":
        raise skillq.SkillError(token, token, details={token: token})
    return {token: token}
"""
FUNCTIONS = f"""{BODY}
skillq.skill(name="leak.sync")(leak)

@skillq.skill(name="leak.async")
async def leak_async(mode=""):
    return leak(mode)
"""
RUNNERS = pytest.mark.parametrize("skill", ["leak.sandboxed", "leak.sync", "leak.async"])


@pytest.fixture(scope="module")
def masking_cluster(tmp_path_factory, redis_server):
    with Cluster(tmp_path_factory.mktemp("masking"), redis_server) as cluster:
        config = f'[files]\nurl = "store"\nabove_mb = 1\n[grants."leak.*"]\nsecrets = {json.dumps([*SECRETS])}'
        cluster.write_config(config, FUNCTIONS)
        cluster.start_worker(**SECRETS)
        cluster.add_skill("leak.sandboxed", BODY + '\ndef run(mode=""): return leak(mode)')
        yield cluster


@pytest.fixture
def secrets(monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    return secret_masking.SecretMasker(SECRETS)


def make_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


@RUNNERS
@pytest.mark.parametrize("mode", ["", "fail"])
def test_no_part_of_a_stored_result_holds_a_granted_secret(masking_cluster, skill, mode):
    job = masking_cluster.client.submit(skill, {"mode": mode})
    result = job.result(30)
    assert (result.error.code if mode else result.data) == ("SKILL_ERROR" if mode else {"***": "***"})
    files = {file.name: job.read_file(file.name) for file in result.files}
    assert 'output file "***.txt" contained a granted secret' in result.stderr
    assert 'output file "large.zip" contained a granted secret' in result.stderr
    assert files["***.txt"] == b"key=" + b"*" * len(TOKEN)
    assert zipfile.ZipFile(io.BytesIO(files["large.zip"])).read("key") == b"*" * len(TOKEN) * 3
    assert [file.sha256 for file in result.files] == [hashlib.sha256(file).hexdigest() for file in files.values()]
    with redis.Redis.from_url(masking_cluster.url) as connection:
        stored = str([connection.hgetall(masking_cluster.get_key(f"{key}:{job.id}")) for key in ("job", "data")])
    assert "using ***" in stored
    assert TOKEN not in stored + masking_cluster.processes[0].log


@RUNNERS
def test_short_secrets_are_masked_only_as_whole_tokens(masking_cluster, skill):
    expected = {"id": 154321, "role": "administrator", "url": "***@db:***", "port": "***", "ratio": 0.5432}
    assert masking_cluster.client.run(skill, {"mode": "short"}).data == expected


@RUNNERS
def test_truncating_a_message_reveals_no_prefix_of_a_secret(masking_cluster, skill):
    assert masking_cluster.client.run(skill, {"mode": "truncated"}).error.message.endswith("xx***")


@pytest.mark.parametrize(
    "text",
    ["154321", "3.5432", "5432.10", "is_admin", "administrator", "adminé", "0f3a9cde-abcd-5432-abcd-0123456789ab"],
)
def test_short_secret_inside_a_token_is_kept(secrets, text):
    assert secrets.mask_text(text) == text
    assert secrets.mask_file(text.encode()) == text.encode()


@pytest.mark.parametrize("template", ["{}", "db:{}.", "1,{},2", "a\\n{}", "u%3A{}%40", "\x1b[1m{}", "用户是{}。"])
@pytest.mark.parametrize("value", ["admin", "5432"])
def test_short_secret_between_delimiters_is_masked(secrets, template, value):
    assert secrets.mask_text(template.format(value)) == template.format("***")
    assert secrets.mask_file(template.format(value).encode()) == template.format("*" * len(value)).encode()


def test_keys_that_mask_to_the_same_text_keep_their_entries():
    assert ValueMasker(["admin", "5432"]).mask_value({"admin": 1, "5432": 2, "***": 3}) == {
        "*** (2)": 1,
        "*** (3)": 2,
        "***": 3,
    }


def test_overlapping_secrets_are_masked_together():
    assert ValueMasker(["first-1234-x", "1234-x-second"]).mask_text("a first-1234-x-second b") == "a *** b"


@given(
    st.lists(st.sampled_from(["admin", "5432", TOKEN, "1", " ", ".", "é", "-" * 70]), max_size=20),
    st.integers(1, 90),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_chunk_borders_do_not_change_what_is_masked(parts, chunk_size, encoding):
    secrets = secret_masking.SecretMasker([])
    content = "".join(parts).encode(encoding)
    secrets.add_values(SECRETS.values())
    chunks = [content[start : start + chunk_size] for start in range(0, len(content), chunk_size)]
    assert b"".join(secrets.mask_chunks(chunks)) == b"".join(secrets.mask_chunks([content]))


def test_chance_match_in_compressed_data_is_kept(secrets):
    noise = random.Random(1).randbytes(200)
    assert secrets.mask_file(content := noise + b"\x005432\x00" + noise) == content


def test_short_word_or_number_in_binary_file_is_kept(secrets, tmp_path):
    numpy.save(tmp_path / "array.npy", numpy.zeros(5432))
    with contextlib.closing(sqlite3.connect(tmp_path / "users.db")) as database:
        database.executescript("create table users (name text primary key, admin int)")
    contents = [path.read_bytes() for path in tmp_path.iterdir()]
    for content in [*contents, b"\0\x015432\0\x07", b"%PDF-1.4\n<< /Length 5432 >>"]:
        assert secrets.mask_file(content) == content


@pytest.mark.parametrize("secret", [TOKEN, "hunter2"])
def test_other_secrets_in_binary_file_are_masked(secrets, secret):
    secrets.add_values([secret])
    assert secrets.mask_file(b"\0\1%b\0" % secret.encode()) == b"\0\1%b\0" % (b"*" * len(secret))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_secrets_in_utf16_text_are_masked(secrets, encoding):
    text = f"\ufeffadmin,administrator,154321,5432,x{TOKEN}"
    expected = f"\ufeff*****,administrator,154321,****,x{'*' * len(TOKEN)}"
    assert secrets.mask_file(text.encode(encoding)).decode(encoding) == expected


@pytest.mark.parametrize("compression", [gzip, bz2, lzma])
def test_secret_in_compressed_file_is_masked(secrets, compression):
    assert compression.decompress(secrets.mask_file(compression.compress(TOKEN.encode()))) == b"*" * len(TOKEN)
    assert secrets.mask_file(content := compression.compress(b"no secret")) == content


def test_masked_json_file_is_still_json(secrets):
    assert json.loads(secrets.mask_file(b'{"port": 5432, "id": 154321}')) == {"port": "***", "id": 154321}


def test_masked_workbook_still_opens(secrets):
    workbook = openpyxl.Workbook()
    workbook.active["A5432"] = "user admin"
    workbook.active["B5432"] = 5432
    workbook.save(content := io.BytesIO())
    sheet = openpyxl.load_workbook(io.BytesIO(secrets.mask_file(content.getvalue()))).active
    assert (sheet["A5432"].value, sheet["B5432"].value) == ("user *****", 5432)


def test_nested_archives_are_masked_and_others_are_unchanged(secrets):
    outer = make_zip({"inner.zip": make_zip({"log.gz": gzip.compress(TOKEN.encode() * 9)})})
    inner = zipfile.ZipFile(io.BytesIO(secrets.mask_file(outer))).read("inner.zip")
    assert gzip.decompress(zipfile.ZipFile(io.BytesIO(inner)).read("log.gz")) == b"*" * len(TOKEN) * 9
    assert secrets.mask_file(clean := make_zip({"a": "administrator"})) == clean
    assert secrets.mask_file(b"PK\3\4 " + TOKEN.encode()) == b"PK\3\4 " + b"*" * len(TOKEN)


def test_archive_that_expands_past_the_limit_is_rejected(secrets, monkeypatch):
    monkeypatch.setattr(secret_masking, "_MAX_EXPANDED_BYTES", 1000)
    with pytest.raises(SkillqError, match="OUTPUT_LIMIT"):
        secrets.mask_file(make_zip({"zeros": bytes(4 << 20)}))


def test_short_write_only_value_is_masked_only_as_a_whole_token(masking_cluster):
    code = "def run(pin): raise ValueError(f'pin {pin} of card 9{pin}1')"
    schema = {"properties": {"pin": {"type": "integer", "writeOnly": True}}}
    result = masking_cluster.client.run(masking_cluster.add_skill("pin", code, schema), {"pin": 7788})
    assert result.error.message == "ValueError: pin *** of card 977881"
