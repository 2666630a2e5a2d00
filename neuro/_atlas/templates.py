"""The template space that an image's file name states, and its comparison with an atlas's."""

import re

from neuro._io.images import get_file_name

_ENTITY = r"(?:^|_){}-([0-9A-Za-z+]+)"
_UNSPECIFIED_SPACES = ("template", "standard", "std")  # C-PAC writes space-template
_NATIVE_SPACES = ("anat", "t1w", "t2w", "individual", "native", "orig", "scanner")
_SPECIFIC_MNI = re.compile(r"mni(152n?lin|305|colin|pediatric|infant)")
_ADULT_MNI = re.compile(r"mni(?!pediatric|infant)|ixi549")


def parse_template_name(image: object) -> str | None:
    """Return the BIDS ``space`` or ``tpl`` entity of a file name, plus any cohort, or None."""
    file_name = get_file_name(image)
    space, template, cohort = (
        re.search(_ENTITY.format(key), file_name) for key in ("space", "tpl", "cohort")
    )
    match = space or template
    if match is None:
        return "MNI152NLin6Asym" if "FSLMNI152" in file_name else None  # as Schaefer's are named
    if match[1].lower() in _UNSPECIFIED_SPACES:
        return None
    return f"{match[1]}+{cohort[1]}" if cohort else match[1]


def check_template(actual: str | None, expected: str | None, argument: str) -> None:
    """Raise ValueError if the template of ``argument`` and the atlas's are known, and differ."""
    if actual and expected and not _is_same_template(actual, expected):
        raise ValueError(
            f"{argument} is in the space {actual}, and the atlas in {expected}, so the regions "
            "would not match its anatomy, even after resampling. Register the scans to "
            f"{expected} (fMRIPrep: --output-spaces), or load an atlas made for {actual}. If the "
            f"two are aligned, use atlas = atlas.resample_to({argument}, aligned=True)."
        )


def _is_same_template(first: str, second: str) -> bool:
    """Compare two names, of which one may be less specific, as MNI or MNI152NLin6 is."""
    shorter, longer = sorted(map(_normalize_template, (first, second)), key=len)
    return bool(_ADULT_MNI.match(longer)) if shorter == "mni" else longer.startswith(shorter)


def _normalize_template(name: str) -> str:
    name = name.lower()
    if name in _NATIVE_SPACES:
        return "native"
    if name.startswith(("mni", "icbm")) and not _SPECIFIC_MNI.match(name):
        return "mni"
    name = re.sub("2009[abc](?=a?sym|$)", "2009", name)  # one anatomy, on three grids
    return f"{name}+" if "+" in name else name  # cohort 1 is not a prefix of cohort 10
