"""Reading and changing settings."""

from overspill._library.settings import (
    Config,
    changed,
    config_of,
    for_this_machine,
    read_machine,
    read_settings,
)
