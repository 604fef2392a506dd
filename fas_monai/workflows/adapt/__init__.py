"""Fitting a trained model to a new site from a few labelled patients. `refit` does not import torch."""
