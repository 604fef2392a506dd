"""Users' tables, read by one set of rules for training and for audits. Nothing here imports torch."""
