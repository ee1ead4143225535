"""Assembles the other parts into an `Engine`."""
