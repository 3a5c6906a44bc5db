"""Characters that word processors and web pages put in place of plain ones, and that a reader cannot tell apart."""

import re
import unicodedata

_STAND_INS = {
    " ": "\u00a0\u1680\u2000-\u200a\u202f\u205f\u2800\u3000",
    '"': "\u00ab\u00bb\u201c-\u201f\u2033\uff02",
    "'": "\u00b4\u2018-\u201b\u2032\uff07",
    "-": "\u2010-\u2015\u2212",
    ":": "\uff1a",
    ",": "\uff0c",
    "": "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u00ad\u034f\u061c\u180e\u200b-\u200f\u2028-\u202e\u2060-\u206f\u3164"
    "\ufe00-\ufe0f\ufeff\ufffe\uffff\U000e0000-\U000e007f",
}
UNUSUAL = re.compile(f"[{''.join(_STAND_INS.values())}]")


def plain(character: str) -> str:
    """What was meant: nothing, for an invisible one."""
    if character == "\t":
        return " "
    return next((meant for meant, ranges in _STAND_INS.items() if re.match(f"[{ranges}]", character)), "")


def explain_character(character: str) -> str:
    """Its name, and the cure."""
    if character == "\t":
        return "has a tab, which YAML does not take here; replace it with spaces"
    name, meant = unicodedata.name(character, "control character").lower(), plain(character)
    cure = f"replace it with a plain {'space' if meant == ' ' else meant}" if meant else "delete it"
    return f"has U+{ord(character):04X} ({name}); {cure}"
