"""The `overspill` command. It is a client of the library and the integrations."""
