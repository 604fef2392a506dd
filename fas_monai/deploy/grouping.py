"""Which images are one visit: a patient's study, with their other studies of that day on that device.

For a kind of image without eyes it is the study alone, since another study may be of another part of the body.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from fas_monai.core.eye_words import NO_EYE
from fas_monai.deploy.ledger import Ledger
from fas_monai.deploy.schema import LedgerImage, Visit


def _occasion(study: Sequence[LedgerImage]) -> Hashable:
    """A key that the studies of one visit share. It has the name, since several people may have been given one id."""
    last = next((image for image in reversed(study) if not image.is_doubted), study[-1])
    if last.eye == NO_EYE or not (last.patient and last.date):
        return last.study
    header = json.loads(last.header)
    return last.date, last.device, header.get("PatientName", "").rstrip("^= "), header.get("PatientBirthDate")


def visits_of(images: Sequence[LedgerImage]) -> Iterator[tuple[Visit, list[LedgerImage]]]:
    """Group one patient id's images into visits. An id without an issuer takes the others', if they have just one.

    A visit keeps its key while it has an image of its first study, and when its id gains an issuer.
    """
    issuers = {image.known_by for image in images if image.patient} - {""}
    only_issuer = issuers.pop() if len(issuers) == 1 else ""
    studies, occasions = defaultdict(list), defaultdict[tuple[str, Hashable], list[LedgerImage]](list)
    for image in images:
        studies[image.study, image.known_by or only_issuer].append(image)
    for (_, known_by), study in studies.items():
        occasions[known_by, _occasion(study)] += study
    taken = set[str]()
    for (known_by, _), members in sorted(occasions.items(), key=lambda item: bool(item[0][0])):
        free = {image.visit for image in members} - taken
        choices = [Visit.of(image.study, image.patient, issuer) for image in members for issuer in (known_by, "")]
        visit = next((choice for choice in choices if choice.key in free), choices[0])
        taken.add(visit.key)
        yield visit._replace(known_by=known_by), members


def regroup(ledger: Ledger, changed: LedgerImage) -> None:
    """After this image was added or removed, put the images around it into their visits, and open those that change."""
    ledger.open_visit(changed.visit)
    for visit, members in visits_of([i for i in ledger.images_near(changed) if i.patient == changed.patient]):
        ledger.add_visit(visit)
        for image in (image for image in members if image.visit != visit.key):
            ledger.update_image(image, image._replace(visit=visit.key))
            ledger.open_visit(image.visit)
            ledger.open_visit(visit.key)
