"""Keeps the credentials that a URL may hold out of messages."""

import re
from urllib.parse import unquote

# A secret key may have a slash in it, and a folder's name an @.
_USER = re.compile(r"(?<=://)(?:[^/@]*:.*|[^/]*)(?=@)")
# Azure names a container where others name a user.
_CONTAINER = re.compile(r"(abfss?|az)://[a-z0-9-]+@")
_QUERY = re.compile(r"(?<=\?).+")
_LINK_END = re.compile(r"::(?=/|[\w+.-]+(?:://|::|$))")
_MASK = "***"


def _hide_link(link: str) -> str:
    if not _CONTAINER.match(link):
        link = _USER.sub(_MASK, link)
    return _QUERY.sub(_MASK, link)


def hide(url: str) -> str:
    return "::".join(map(_hide_link, _LINK_END.split(url)))


def scrub(text: str, url: str) -> str:
    """Libraries quote any part of a URL, so each word of its credentials goes."""
    found = [
        secret
        for link in _LINK_END.split(url)
        for secret in _USER.findall(link) + _QUERY.findall(link)
    ]
    words = set(re.findall(r"[^:/@&=?#]+", ":".join([*found, *map(unquote, found)])))
    for word in sorted(words, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", _MASK, text, flags=re.I)
    return text
