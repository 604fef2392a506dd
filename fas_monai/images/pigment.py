"""A score for the colour of the fundus, after the retinal pigment score of Rajesh et al. (Nat Commun 16:60, 2025).

Theirs is the first principal component of a* and b* in CIELAB. In ODIR-5K that is their sum, which is fixed here, so
that an image has the same score in every cohort.
"""

from collections.abc import Sequence

import numpy as np

# From linear sRGB to XYZ (IEC 61966-2-1). Each row's sum is the white point's.
_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def pigment_score(colour: Sequence[float]) -> float:
    """Minus the sum of a* and b*. Pigment absorbs the choroid's red and yellow, so more of it gives a higher score.

    `colour` is the retina's mean red, green and blue. They are scaled to add up to 1, which takes out the exposure.
    """
    encoded = np.divide(colour, sum(colour))
    linear = np.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)
    x, y, z = np.cbrt(_TO_XYZ @ linear / _TO_XYZ.sum(axis=1))
    return round(-float(500 * (x - y) + 200 * (y - z)), 1)
