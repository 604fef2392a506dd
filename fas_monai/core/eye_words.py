"""The words for the left and the right eye, in tables, file names and DICOM headers."""

SIDES = ("left", "right")
# The side of an image of a kind without eyes. All such images of a visit count as one eye's do.
NO_EYE = "none"
# These mean an eye in any column, so the groups L and left are one.
PLAIN_SPELLINGS = {"left": ("l", "os"), "right": ("r", "od")}
# These mean an eye only where one is expected. OI is Spanish, OE Portuguese and OG French for the Latin OS.
_OTHER_SPELLINGS = {"left": ("le", "lt", "oi", "oe", "og"), "right": ("re", "rt")}
SIDE_OF_WORD = {word: side for side in SIDES for word in (side, *PLAIN_SPELLINGS[side], *_OTHER_SPELLINGS[side])}
NOT_ONE_EYE = frozenset({"b", "both", "botheyes", "ou", "ao", "u"})
_LATERALITIES = {"L": "left", "R": "right", "B": "both"}


def eye_of_laterality(code: str) -> str:
    """Left, right or both for a value of DICOM's Image Laterality, and unknown for any other text."""
    return _LATERALITIES.get(code, "unknown")
