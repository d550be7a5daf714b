"""The docs' links lead somewhere, and the messages that they quote exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


@pytest.mark.parametrize(
    ("term", "page"),
    [
        ("all-gather", "training"),
        ("reduce-scatter", "training"),
        ("HSDP", "training"),
        ("pipeline bubble", "pipeline"),
        ("MFU", "planning"),
        ("activation checkpointing", "memory"),
        ("context parallelism", "splitting"),
        ("GQA", "splitting"),
    ],
)
def test_a_search_for_a_term_of_the_field_finds_its_page(term, page):
    assert term.lower() in (ROOT / f"docs/{page}.md").read_text().lower()


def test_troubleshooting_quotes_real_messages():
    files = [
        *ROOT.glob("frontend/**/*.py"),
        *(f for part in ("runtime", "passes") for f in ROOT.glob(f"{part}/**/*.cpp")),
    ]
    # A long message is a row of literals.
    source = re.sub(r'"\s+(<<\s+)?f?"', "", "".join(f.read_text() for f in files))
    page = (ROOT / "docs/troubleshooting.md").read_text()
    messages = re.findall(r"^\| `(.*?)` \|", page, re.M)
    assert messages
    assert not [message for message in messages if message not in source]
