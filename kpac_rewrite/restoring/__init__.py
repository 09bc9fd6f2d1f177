"""Undoes hardening: bit for bit by a file's recipe, or else into a working equivalent."""
