"""Measurements: a whole model against its peers, the drive, and one layer of experts."""
