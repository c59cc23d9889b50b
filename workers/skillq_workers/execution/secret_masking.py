"""Read a skill's granted secrets from the environment, and mask them in files of any size.

Masking guards against accidents. A skill that intends to leak a secret can encode it in other ways.
"""

import bz2
import codecs
import contextlib
import copy
import enum
import functools
import gzip
import io
import itertools
import lzma
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import msgspec

from skillq import json_decoding
from skillq.errors import SkillqError
from skillq.files.file_content import CHUNK_BYTES
from skillq.gateway.masking import ValueMasker
from skillq.gateway.secret_matching import CONTEXT_LENGTH, Span, find_spans, is_short
from skillq.limits import MB
from skillq_workers.worker_context import WorkerContext

_ZIP_MAGIC = b"PK\3\4"
_MAX_ARCHIVE_DEPTH = 3
_MAX_EXPANDED_BYTES = 2048 * MB
_MAX_EXPANSION_RATIO = 100
_HEAD_BYTES = 8192
_UTF16_ENCODINGS = ("utf-16-le", "utf-16-be")
_MASK_TABLE = b"\0" + b"*" * 255
"""Replaces every byte except NUL by an asterisk, so that masked UTF-16 text is still UTF-16."""
# What the standard library raises for a damaged, encrypted or unsupported archive.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError)


class _Compression(NamedTuple):
    """A format that compresses a single stream."""

    magic: bytes
    open_reader: Callable[[IO[bytes]], Any]
    open_writer: Callable[[IO[bytes]], Any]


_COMPRESSIONS = (
    _Compression(b"\x1f\x8b\x08", gzip.open, lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0)),
    _Compression(b"BZh", bz2.open, functools.partial(bz2.open, mode="wb")),
    _Compression(b"\xfd7zXZ\0", lzma.open, functools.partial(lzma.open, mode="wb", preset=1)),
)


class ContentKind(enum.Enum):
    """Decides where a short secret is left in place, because it probably occurs there by chance."""

    TEXT = enum.auto()
    OFFICE_XML = enum.auto()
    """Short secrets are kept in markup and in numeric cells."""
    BINARY = enum.auto()
    """Short secrets that are a plain word or number are kept, such as a column name or an array's length."""


class SecretMasker(ValueMasker):
    def __init__(self, names: Iterable[str]) -> None:
        """`names` are environment variables. Those that are not set are ignored."""
        self.values = {name: os.environ[name] for name in names if name in os.environ}
        super().__init__(self.values.values())

    def mask_file(self, content: bytes) -> bytes:
        """Return the masked `content` of a file, which may be an archive. A JSON file remains valid."""
        masked = b"".join(FileMasker(self, io.BytesIO(content)).iter_masked_chunks())
        if masked != content and _is_json(content) and not _is_json(masked):  # Asterisks have replaced a number.
            return msgspec.json.encode(self.mask_value(json_decoding.decode_exact(content)))
        return masked

    def mask_bytes(self, content: bytes) -> bytes:
        return b"".join(self.mask_chunks([content]))

    def mask_chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Mask a stream of text, which is not an archive."""
        return itertools.starmap(_mask_spans, self.scan_chunks(chunks, ContentKind.TEXT))

    def scan_chunks(self, chunks: Iterable[bytes], kind: ContentKind) -> Iterator[tuple[bytes, list[Span]]]:
        """Yield the same bytes in new chunks, each with its spans to mask. Secrets across chunk borders are found."""
        max_secret_bytes = 4 * max(map(len, self.variants), default=0)  # In UTF-8 and in UTF-16.
        margin = max_secret_bytes + CONTEXT_LENGTH
        window = b""
        offset = 0  # window[:offset] has been yielded, and is kept as context.
        for chunk in itertools.chain(chunks, [None]):
            window += chunk or b""
            limit = len(window) if chunk is None else len(window) - margin
            if limit > offset:
                spans = [
                    (max(start, offset) - offset, min(end, limit) - offset)
                    for start, end in self._find_byte_spans(window, kind)
                    if start < limit and end > offset
                ]
                yield window[offset:limit], spans
                window = window[max(limit - margin, 0) :]
                offset = min(limit, margin)

    def _find_byte_spans(self, content: bytes, kind: ContentKind) -> Iterator[Span]:
        may_be_utf16 = b"\0" in content
        for variant in self.variants:
            encoded = os.fsencode(variant)
            if kind is ContentKind.BINARY and is_short(encoded) and (encoded.isdigit() or encoded.isalpha()):
                continue
            keeps_markup = kind is ContentKind.OFFICE_XML and is_short(encoded)
            yield from (
                span for span in find_spans(content, encoded) if not (keeps_markup and _is_markup(content, span))
            )
            if may_be_utf16 or not variant.isascii():
                for encoding in _UTF16_ENCODINGS:
                    yield from _find_utf16_spans(content, variant, encoding)


@functools.lru_cache(maxsize=1024)
def get_secret_masker(worker: WorkerContext, skill_name: str) -> SecretMasker:
    return SecretMasker(worker.config.get_grant(skill_name).secrets)


class FileMasker:
    """Masks one seekable file. An archive is rewritten member by member, and only if it contains a secret."""

    def __init__(
        self,
        secrets: SecretMasker,
        file: IO[bytes],
        temp_directory: str | None = None,
        checkpoint: Callable[[], None] = lambda: None,
    ) -> None:
        """A rewritten archive is buffered in `temp_directory`. `checkpoint` is called for each chunk, and may raise."""
        self.has_found_secret = False
        """Final once `iter_masked_chunks` is exhausted."""
        self._secrets = secrets
        self._file = file
        self._remaining_bytes = _MAX_EXPANDED_BYTES + _MAX_EXPANSION_RATIO * file.seek(0, os.SEEK_END)
        self._temp_directory = temp_directory
        self._checkpoint = checkpoint

    def iter_masked_chunks(self) -> Iterator[bytes]:
        return self._mask_member(self._file, depth=0, is_in_office_document=False)

    def _mask_member(self, file: IO[bytes], depth: int, is_in_office_document: bool) -> Iterator[bytes]:
        """Yield the masked content of `file`, which is inside `depth` archives."""
        archive_has_secret = self._scan_archive(file, depth)
        if archive_has_secret is None:
            for chunk, spans in self._scan_plain_file(file, is_in_office_document):
                self.has_found_secret |= bool(spans)
                yield _mask_spans(chunk, spans)
        elif not archive_has_secret:
            yield from self._read_chunks(file)
        else:
            self.has_found_secret = True
            with tempfile.SpooledTemporaryFile(CHUNK_BYTES, dir=self._temp_directory) as output:
                try:
                    self._rewrite_archive(file, output, depth)
                except OSError as error:
                    raise SkillqError("DISK_LIMIT", f"The worker cannot write a masked archive: {error}") from error
                yield from self._read_chunks(output)

    def _scan_archive(self, file: IO[bytes], depth: int) -> bool | None:
        """Return whether the archive contains a secret, or None if `file` is not a readable archive.

        Every member is read to its end, so that rewriting cannot fail on a damaged one.
        """
        if depth >= _MAX_ARCHIVE_DEPTH:
            return None
        with contextlib.suppress(*_ARCHIVE_ERRORS):
            if compression := _detect_compression(file):
                with compression.open_reader(file) as member:
                    return self._scan_member(member, depth + 1, is_in_office_document=False)
            if _read_head(file).startswith(_ZIP_MAGIC):
                with zipfile.ZipFile(file) as archive:
                    is_office_document = _is_office_document(archive)
                    has_secret = self._secrets.mask_bytes(archive.comment) != archive.comment
                    for entry in archive.infolist():
                        has_secret |= self._secrets.mask_text(entry.filename) != entry.filename
                        with archive.open(entry) as member:
                            has_secret |= self._scan_member(member, depth + 1, is_office_document)
                    return has_secret
        return None

    def _scan_member(self, file: IO[bytes], depth: int, is_in_office_document: bool) -> bool:
        """Return whether the archive member `file` contains a secret. Raise if the archive expands beyond the limit."""
        archive_has_secret = self._scan_archive(file, depth)
        if archive_has_secret is not None:
            return archive_has_secret
        has_secret = False
        for chunk, spans in self._scan_plain_file(file, is_in_office_document):
            has_secret |= bool(spans)
            self._remaining_bytes -= len(chunk)
            if self._remaining_bytes < 0:
                limit = f"{_MAX_EXPANDED_BYTES // MB} MB plus {_MAX_EXPANSION_RATIO} times its size"
                raise SkillqError(
                    "OUTPUT_LIMIT", f"An archive expands to more than {limit}, so secrets cannot be masked in it."
                )
        return has_secret

    def _scan_plain_file(self, file: IO[bytes], is_in_office_document: bool) -> Iterator[tuple[bytes, list[Span]]]:
        if _is_binary(_read_head(file)):
            kind = ContentKind.BINARY
        else:
            kind = ContentKind.OFFICE_XML if is_in_office_document else ContentKind.TEXT
        return self._secrets.scan_chunks(self._read_chunks(file), kind)

    def _rewrite_archive(self, file: IO[bytes], output: IO[bytes], depth: int) -> None:
        if compression := _detect_compression(file):
            with compression.open_reader(file) as reader, compression.open_writer(output) as writer:
                for chunk in self._mask_member(reader, depth + 1, is_in_office_document=False):
                    writer.write(chunk)
            return
        with zipfile.ZipFile(file) as source, zipfile.ZipFile(output, "w") as target:
            is_office_document = _is_office_document(source)
            target.comment = self._secrets.mask_bytes(source.comment)
            for entry, name in zip(source.infolist(), self._secrets.mask_names(source.namelist()), strict=True):
                masked_entry = copy.copy(entry)
                masked_entry.filename = name
                masked_entry.extra = b""
                with source.open(entry) as member, target.open(masked_entry, "w") as masked_member:
                    masked_member.writelines(self._mask_member(member, depth + 1, is_office_document))

    def _read_chunks(self, file: IO[bytes]) -> Iterator[bytes]:
        file.seek(0)
        while chunk := file.read(CHUNK_BYTES):
            self._checkpoint()
            yield chunk


def _mask_spans(chunk: bytes, spans: list[Span]) -> bytes:
    """Mask `spans` in `chunk`. The length is kept, so that offsets in a binary file remain valid."""
    if not spans:
        return chunk
    masked = bytearray(chunk)
    for start, end in spans:
        masked[start:end] = masked[start:end].translate(_MASK_TABLE)
    return bytes(masked)


def _find_utf16_spans(content: bytes, secret: str, encoding: str) -> Iterator[Span]:
    """Find `secret` in the UTF-16 `encoding`. The text around a match is decoded to apply the rules of `find_spans`."""
    encoded = secret.encode(encoding, "surrogatepass")
    start = -1
    while (start := content.find(encoded, start + 1)) >= 0:
        end = start + len(encoded)
        before = content[max(start - CONTEXT_LENGTH, start % 2) : start].decode(encoding, "replace")
        after = content[end : end + CONTEXT_LENGTH].decode(encoding, "replace")
        if (len(before), len(before) + len(secret)) in find_spans(before + secret + after, secret):
            yield start, end


def _read_head(file: IO[bytes]) -> bytes:
    """Return the first bytes of `file`, and rewind it."""
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return head


def _detect_compression(file: IO[bytes]) -> _Compression | None:
    head = _read_head(file)
    return next((compression for compression in _COMPRESSIONS if head.startswith(compression.magic)), None)


def _is_binary(head: bytes) -> bool:
    """Return whether the file that begins with `head` is a PDF, or has a NUL byte and no UTF-16 byte order mark."""
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return head.startswith(b"%PDF-") or (b"\0" in head and not is_utf16)


def _is_office_document(archive: zipfile.ZipFile) -> bool:
    return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def _is_markup(content: bytes, span: Span) -> bool:
    """Return whether `span` is in an XML tag or a cell's <v> element, where asterisks would corrupt the document."""
    start, end = span
    before = content[max(start - CONTEXT_LENGTH, 0) : start]
    after = content[end : end + CONTEXT_LENGTH]
    return before.endswith(b"<v>") or b"<" in before.rpartition(b">")[2] or b">" in after.partition(b"<")[0]


def _is_json(content: bytes) -> bool:
    try:
        return isinstance(json_decoding.decode(content), dict | list)
    except ValueError:
        return False
