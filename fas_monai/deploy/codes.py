"""The coded concepts of our reports."""

import hashlib

from pydicom.sr.coding import Code

from fas_monai.deploy.origin import on_one_line
from fas_monai.deploy.schema import DeployedModel
from fas_monai.images.headers import RETINA
from fas_monai.images.kinds import kind_named

LOCAL_SCHEME = "99FASMONAI"
PROBABILITY = Code("122157", "DCM", "Probability")
EYES = {
    "left": Code("7771000", "SCT", "Left"),
    "right": Code("24028007", "SCT", "Right"),
    "both": Code("51440002", "SCT", "Bilateral"),
}
PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
DEVICE = Code("121007", "DCM", "Device")
THRESHOLD = Code("122411", "DCM", "Threshold Value")
BEST_ILLUSTRATION = Code("121080", "DCM", "Best illustration of finding")
COMMENT = Code("121106", "DCM", "Comment")
NO_UNITS = Code("1", "UCUM", "no units")
UNKNOWN_LATERALITY = Code("272741003", "SCT", "Laterality"), Code("261665006", "SCT", "Unknown")
DECISIONS = {
    0: Code("272519000", "SCT", "Absent"),
    1: Code("52101004", "SCT", "Present"),
    None: Code("82334004", "SCT", "Indeterminate"),
}
UNUSABLE = Code("111101", "DCM", "Image Quality"), Code("111235", "DCM", "Unusable - Quality renders image unusable")
RECOMMENDATION = Code("121075", "DCM", "Recommendation")
REFERRALS = {
    "refer": Code("REFER", LOCAL_SCHEME, "Refer"),
    "no referral": Code("NOREFERRAL", LOCAL_SCHEME, "No referral"),
    "retake": Code("RETAKE", LOCAL_SCHEME, "Retake"),
    "withdrawn": Code("WITHDRAWN", LOCAL_SCHEME, "Withdrawn"),
}


def long_string(text: str) -> str:
    """As DICOM's type LO takes it: at most 64 bytes, without the backslash that would split a value in two."""
    plain = on_one_line(text).replace("\\", " ")
    return plain.encode()[:64].decode(errors="ignore").strip()


def local_code(name: str) -> Code:
    return Code(hashlib.sha256(name.casefold().encode()).hexdigest()[:12].upper(), LOCAL_SCHEME, long_string(name))


def anatomy(model: DeployedModel) -> Code | None:
    """An early ledger does not say what kind of image its model took, and all of them showed a retina."""
    return kind_named(model.image_kind).anatomy if model.image_kind else RETINA


def finding(model: DeployedModel) -> Code:
    named = model.finding
    if named and named["code"]:
        return Code(long_string(named["code"]), long_string(named["scheme"])[:16], long_string(named["name"]))
    return local_code(named["name"] if named else model.title)


def question(model: DeployedModel) -> Code:
    """What is present or absent. For a model of the higher grades alone, that is not the disease itself."""
    if model.rules_out_finding:
        return finding(model)
    if model.finding and model.label_rule and len(model.title.encode()) > 64:
        # The grades come first, so that DICOM's limit cuts the name. Stored codes are digests of this exact text.
        return local_code(f"{model.label_rule[:40]}: {model.finding['name']} of ")
    return local_code(model.title)
