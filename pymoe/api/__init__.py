"""The Python interface: a model in this process, how it streams, and its replies."""
