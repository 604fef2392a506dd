"""A finished run as a MONAI Bundle that stands alone."""
