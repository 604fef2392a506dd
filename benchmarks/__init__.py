"""The measurements behind README.md in this folder. Run each from the repository's root: python -m benchmarks.NAME"""
