"""Grids of bundle runs from one YAML file, and their report."""
