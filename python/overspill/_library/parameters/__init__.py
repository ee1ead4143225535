"""Parameters as guards, and the ways in which an operation gets their values."""
