"""What fits in this machine's memory, and how fast it would run."""
