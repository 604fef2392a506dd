"""Whether a model may score an image: `ok`, `ungradable` or `refused`, and why.

These tests need no trained weights. The one that does is `networks.outliers`, which `Predictor` applies after them.
"""

from fas_monai.images.admission.appearance import describe
from fas_monai.images.admission.examination import Examination, ImageMeasurements, examine
from fas_monai.images.admission.verdict import OTHER_KIND, SEEN, Admission, Verdict

__all__ = ["OTHER_KIND", "SEEN", "Admission", "Examination", "ImageMeasurements", "Verdict", "describe", "examine"]
