"""Images of made-up results as the monitor gets them, without a model or a report."""

from collections import defaultdict

from fas_monai.deploy.monitor.visits import Screening
from fas_monai.deploy.referrals import answer_for
from fas_monai.deploy.schema import Visit


def screened(images, model):
    """Each study is a visit, which the model answers by its threshold."""
    visits, key = defaultdict(list), model.key
    for image in images:
        visit = Visit.of(image.study, image.patient, image.known_by)
        decision = None if image.probability is None else int(image.probability >= model.threshold)
        visits[visit].append(image._replace(model=key, decision=decision, visit=visit.key))
    return [
        Screening(visit, members, answer_for(visit, members, {key: model}, {}).referral, model)
        for visit, members in visits.items()
    ]
