"""Models to test and measure with: one small real one, and synthetic ones of any size."""
