"""Building an engine, and its optimizer."""

from overspill._library.checkpoints.saved_stage import SavedStage
from overspill._library.engine.engine import Engine
from overspill._library.engine.offload import build_engine, replace_engine
from overspill._library.modules.compiling import compile_blocks, compile_layers
from overspill._library.optimizers.adamw import AdamW
from overspill._library.optimizers.adoption import adopt, is_in_engine
from overspill._library.passes.backward import in_backward
