"""What people add to a PDF's page, and its text lacks: a form's values, and typed notes."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from pypdfium2 import raw

_NO_VALUE = (raw.FPDF_FORMFIELD_PUSHBUTTON, raw.FPDF_FORMFIELD_SIGNATURE)
_NOTES = (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_TEXT)


def describe(page: Any, textpage: Any, form: Any) -> Iterator[str]:
    """A line for each. A field's name often means nothing, so the text beside it is quoted."""
    seen = set()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            if (entry := _entry(annotation, form)) is None or entry in seen:
                continue
            if entry[0] != "Note":  # each button of a group has the group's name and value
                seen.add(entry)
            raw.FPDFAnnot_GetRect(annotation, box := raw.FS_RECTF())
            middle = (box.bottom + box.top) / 2
            line = " ".join(textpage.get_text_bounded(bottom=middle - 3, top=middle + 3).split())
            yield f'{entry[0]}, beside "{line}": {entry[1]}' if line else ": ".join(entry)
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _entry(annotation: Any, form: Any) -> tuple[str, str] | None:
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    if kind in _NOTES:
        text = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        return ("Note", text) if text else None
    if kind != raw.FPDF_ANNOT_WIDGET or not form:
        return None
    if raw.FPDFAnnot_GetFormFieldType(form, annotation) in _NO_VALUE:
        return None
    name = _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
    return f"Field {name}", _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation) or "(empty)"


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(size := getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")
