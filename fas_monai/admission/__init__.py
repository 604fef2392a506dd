"""Whether a model may score an image: `ok`, `ungradable` or `refused`, and why. It needs no trained weights."""

from fas_monai.admission.appearance import describe
from fas_monai.admission.examination import Examination, Signs, examine
from fas_monai.admission.verdict import SEEN, Admission, Verdict

__all__ = ["SEEN", "Admission", "Examination", "Signs", "Verdict", "describe", "examine"]
