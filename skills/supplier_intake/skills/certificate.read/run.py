"""Read the kind, the holder and the expiry date of a certificate from a PDF or text file."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import pdfplumber
from pdfplumber.utils.exceptions import PdfminerException

from skillq import SkillError, tables

HOLDER = r"(?:issued to|awarded to|holder|insured|company)\s*:\s*([^\r\n]+)|certify that:?\s+([^\r\n]+)"
EXPIRY = r"(?:valid (?:until|through|to)|expir(?:es(?: on)?|y(?: date)?|ation date))\s*:?\s*(\w+[\w ,./-]{5,20})"
DATE = r"\d{4}-\d\d-\d\d|\d\d?[./-]\d\d?[./-]\d{4}|\d\d? \w+ \d{4}|\w+ \d\d? \d{4}"
DATE_FORMATS = ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"]
DATE_FORMATS += ["%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y"]


def run(file: str | None = None) -> dict[str, str]:
    name = tables.find_file(file)
    text = read_text(name)
    kinds = [f"ISO {number}" for number in re.findall(r"(?i)\bISO(?:/IEC)?[ -]?(\d{4,5})\b", text)]
    if not kinds and re.search(r"(?i)\binsurance\b", text):
        kinds = ["insurance"]
    holders = [" ".join("".join(groups).split()) for groups in re.findall(HOLDER, text, re.IGNORECASE)]
    expiry_dates = [day for phrase in re.findall(EXPIRY, text, re.IGNORECASE) for day in parse_dates(phrase)]
    return {
        "file": name,
        "kind": get_only_value(kinds, "kind", name),
        "holder": get_only_value(holders, "holder", name),
        "expires": get_only_value(expiry_dates, "expiry date", name),
    }


def read_text(name: str) -> str:
    try:
        if not name.lower().endswith(".pdf"):
            return Path(name).read_text("utf-8-sig")
        with pdfplumber.open(name) as pdf:
            return "\n".join(page.extract_text() for page in pdf.pages)
    except (UnicodeError, PdfminerException):
        raise SkillError("UNREADABLE", f"{name} is neither a readable PDF file nor UTF-8 text.") from None


def parse_dates(phrase: str) -> Iterator[str]:
    """Yield every ISO date that the start of `phrase` can mean. 03/04/2030 has two."""
    match = re.match(DATE, re.sub(r"(?<=\d)(st|nd|rd|th)\b|,", "", phrase))
    if match is None:
        return
    for date_format in DATE_FORMATS:
        with contextlib.suppress(ValueError):
            yield datetime.strptime(match[0], date_format).date().isoformat()


def get_only_value(values: list[str], field_name: str, file_name: str) -> str:
    """Return the one distinct value in `values`. Raises UNREADABLE if there is none, and AMBIGUOUS if several."""
    if not values:
        raise SkillError("UNREADABLE", f"{file_name} does not say its {field_name}.")
    if len(set(values)) > 1:
        raise SkillError("AMBIGUOUS", f"The {field_name} of {file_name} could be {' or '.join(sorted(set(values)))}.")
    return values[0]
