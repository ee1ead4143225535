"""The library's public names. The commands and the integrations import nothing else of it.

There are several modules so that a command imports only what it needs.
"""
