"""Parameters that are not in memory, dividing them into units, and exporting them."""

from overspill._library.checkpoints.save_and_load import read_shared
from overspill._library.exports.exporter import (
    FILE_BYTES,
    dtype_to_read,
    dtype_to_write,
    joined,
    unread,
    write_export,
)
from overspill._library.parameters.guard import Guard, become
from overspill._library.parameters.handover import spec_of
from overspill._library.parameters.held import Held
from overspill._library.parameters.pending import Pending, deferred, realise
from overspill._library.parameters.splits import (
    SplitModule,
    follow_split,
    note_splits,
    split_stacks,
)
from overspill._library.parameters.units import Unit, UnitChoice, divide
