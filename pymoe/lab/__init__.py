"""Measuring speed and quality, and the models to measure them on."""
