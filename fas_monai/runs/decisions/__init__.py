"""From probabilities to an answer for an image, an eye and a patient. Training, the audit and deployment all ask here.

A decision is 1 for positive or refer, 0 for negative or no referral, and NaN for no result, which calls for a retake.
"""

from fas_monai.runs.decisions.rule import DecisionRule

__all__ = ["DecisionRule"]
