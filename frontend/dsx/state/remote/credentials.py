"""Keeps the credentials that a URL may hold out of messages."""

import re
from urllib.parse import unquote

# A secret key may have a slash in it, and a folder's name an @.
_USER = re.compile(r"(?<=://)(?:[^/@]*:.*|[^/]*)(?=@)")
_QUERY = re.compile(r"(?<=\?).+")
_LINK_END = re.compile(r"::(?=/|[\w+.-]+(?:://|::|$))")
_MASK = "***"


def hide(url: str) -> str:
    links = _LINK_END.split(url)
    return "::".join(_QUERY.sub(_MASK, _USER.sub(_MASK, link)) for link in links)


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
