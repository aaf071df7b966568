"""Starting llama-server, and asking one that runs."""
