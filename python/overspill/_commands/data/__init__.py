"""Turns the files that people have into the sequences that `overspill train` learns."""
