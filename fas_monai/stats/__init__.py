"""The statistics, in NumPy alone. Every metric, handler and report gets its figures here."""
