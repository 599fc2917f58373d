"""The pipeline from a concept to a validated book: token collection, probe training, validation and audits."""
