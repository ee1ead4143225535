"""The library's public names. The commands and the integrations import nothing else of it.

They are in several modules so that each command imports only what it needs:

- `files`: finding checkpoints, staged saves, and the names of exported files. It needs no PyTorch.
- `settings`: reading and changing settings.
- `weights`: parameters that are not in memory, dividing them into units, and exporting them.
- `engine`: building an engine, and its optimizer.
- `trainers`: calls on an engine that trainers need and users do not.

An integration plugs in through the protocol in `_library/integration.py`.
"""
