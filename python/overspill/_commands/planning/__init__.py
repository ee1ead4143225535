"""Measures machines and predicts steps, for `overspill probe`, `plan` and `compare`."""
