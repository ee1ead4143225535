"""What the fork server does once, so that the processes which it starts need not."""

import atexit
import gc
import importlib
import os

# Collecting among these imports takes seconds, and finds nothing.
gc.disable()
for name in (
    "pytest",
    "overspill.transformers",
    "overspill._commands.cli.compare",
    "overspill._commands.cli.plan",
    "overspill._commands.cli.train",
    "peft",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)

# PEFT's first adapter imports the compiler. With a GPU, that might start CUDA before the fork.
if not os.path.exists("/dev/nvidiactl"):
    importlib.import_module("torch._inductor.compile_fx")

# Each of these builds tables at its first call, in about a tenth of a second.
importlib.import_module("chardet").detect(b"{}")
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("")

gc.freeze()  # Or a collection in a child would copy every page.
gc.enable()
atexit.register(gc.unfreeze)  # Or Triton reports its types as leaked.
