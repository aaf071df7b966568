"""What a command reads from its user, and how it shows its results."""
