"""Manifests, public data sets, image decoding, samplers and phantoms."""
