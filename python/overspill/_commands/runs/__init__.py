"""A run of `overspill train`, from its start or checkpoint to its export."""
