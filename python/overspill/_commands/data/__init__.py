"""Turns the files that people have into the sequences that `overspill train` learns.

The steps, in order:
- `sources` finds the files, and `formats`, `json_stream` and `hub` read their rows.
- `layouts` says what a row means, with the help of `columns` and `messages`.
- `tokens` tokenises it, `batching` does that on all cores, and `corpus` stores the result.
- `sequences` makes sequences and batches, and `account` describes them to the user.
"""
