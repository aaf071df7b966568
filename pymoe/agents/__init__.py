"""Pointing coding agents at a server."""
