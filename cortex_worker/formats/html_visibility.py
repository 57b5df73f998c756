"""Removes the HTML elements that their own attributes hide. Style sheets are not evaluated."""

import re

from bs4 import BeautifulSoup, Tag

_HIDING_STYLE = re.compile(
    r"(^|;)\s*(display\s*:\s*none|visibility\s*:\s*(hidden|collapse))\b", re.IGNORECASE
)
# React streams visible content in hidden elements with such ids, and a script moves it.
_STREAMED_SEGMENT_ID = re.compile(r"S:[0-9a-f]+")


def remove_hidden_elements(html: str | bytes, encoding: str | None = None) -> tuple[str, bool]:
    """Return `html` without its hidden text, and whether it had any."""
    soup = BeautifulSoup(html, "html.parser", from_encoding=encoding)
    hidden_elements = [tag for tag in soup.find_all(_is_hidden) if tag.get_text(strip=True)]
    for element in hidden_elements:
        if element.name in ("td", "th"):  # The later cells keep their columns.
            element.clear()
        else:
            element.extract()
    return str(soup), bool(hidden_elements)


def _is_hidden(tag: Tag) -> bool:
    # A hidden `html` or `body` is revealed by a script when the page has loaded.
    if tag.name in ("html", "body") or _STREAMED_SEGMENT_ID.fullmatch(str(tag.get("id"))):
        return False
    return (
        tag.name == "template"
        or tag.get("hidden") not in (None, "until-found")
        or bool(_HIDING_STYLE.search(str(tag.get("style", ""))))
    )
