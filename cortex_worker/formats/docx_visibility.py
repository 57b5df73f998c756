"""Removes what a Word document does not show: hidden text and tracked deletions."""

from typing import Any

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_NOTE_TYPES = ("footnote", "endnote")


class HiddenTextFilter:
    def __init__(self, styles: Any) -> None:
        """`styles` is the root element of the document's styles part."""
        self.has_removed_text = False  # Tracked deletions do not count: they are not content.
        self._removed_notes: set[tuple[str, str]] = set()
        self._styles = {style.get(f"{_W}styleId"): style for style in styles.iter(f"{_W}style")}
        self._default_styles = {
            style.get(f"{_W}type"): style_id
            for style_id, style in self._styles.items()
            if style.get(f"{_W}default") in ("1", "true", "on")
        }
        self._is_hidden_by_default = _read_vanish(styles.find(f"{_W}docDefaults/{_W}rPrDefault"))

    def remove_hidden_text(self, root: Any) -> None:
        """Edit a part in place. The main part must come first, as it has the note references."""
        for note_type in _NOTE_TYPES:
            for note in root.findall(f"{_W}{note_type}"):
                if (note_type, note.get(f"{_W}id")) in self._removed_notes:
                    self._remove_element(note)
        for deletion in list(root.iter(f"{_W}del", f"{_W}moveFrom")):
            parent = deletion.getparent()
            self._remove_element(parent.getparent() if parent.tag == f"{_W}trPr" else deletion)
        hidden_elements = [run for run in root.iter(f"{_W}r") if self._is_run_hidden(run)] + [
            row for row in root.iter(f"{_W}tr") if _read_toggle(row.find(f"{_W}trPr/{_W}hidden"))
        ]
        for element in hidden_elements:
            self.has_removed_text |= any(text.text for text in element.iter(f"{_W}t"))
            self._remove_element(element)

    def _remove_element(self, element: Any) -> None:
        for note_type in _NOTE_TYPES:
            references = element.iter(f"{_W}{note_type}Reference")
            self._removed_notes.update(
                (note_type, reference.get(f"{_W}id")) for reference in references
            )
        if (parent := element.getparent()) is not None:
            parent.remove(element)

    def _is_run_hidden(self, run: Any) -> bool:
        """Return whether `run` is hidden: by direct formatting if set, or else by any style."""
        if (is_hidden := _read_vanish(run)) is not None:
            return is_hidden
        paragraph, table = (next(run.iterancestors(f"{_W}{tag}"), None) for tag in ("p", "tbl"))
        values = (
            self._resolve_vanish(run, f"{_W}rPr/{_W}rStyle", "character"),
            self._resolve_vanish(paragraph, f"{_W}pPr/{_W}pStyle", "paragraph"),
            self._resolve_vanish(table, f"{_W}tblPr/{_W}tblStyle", "table"),
        )
        return any(values) or (bool(self._is_hidden_by_default) and False not in values)

    def _resolve_vanish(self, element: Any, style_path: str, style_type: str) -> bool | None:
        """Follow `basedOn` from the style of `element` to the first style that sets `vanish`."""
        if element is None:
            return None
        reference = element.find(style_path)
        style_id = (
            self._default_styles.get(style_type) if reference is None else reference.get(f"{_W}val")
        )
        visited_ids = set()
        while style_id in self._styles and style_id not in visited_ids:
            visited_ids.add(style_id)
            if (is_hidden := _read_vanish(self._styles[style_id])) is not None:
                return is_hidden
            if (base := self._styles[style_id].find(f"{_W}basedOn")) is not None:
                style_id = base.get(f"{_W}val")
        return None


def _read_vanish(element: Any) -> bool | None:
    return None if element is None else _read_toggle(element.find(f"{_W}rPr/{_W}vanish"))


def _read_toggle(element: Any) -> bool | None:
    return None if element is None else element.get(f"{_W}val") not in ("0", "false", "off")
