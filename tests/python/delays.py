"""Makes the trainer's stream run late, so that a slot reused too soon gives wrong numbers."""

import os
from contextlib import ExitStack

import torch
from torch.nn.modules import module
from torch.utils._pytree import tree_leaves

CYCLES_PER_MICROSECOND = 1500

hooks = ExitStack()


def delay_the_trainer():
    """Around every module's forward and before its backward, if the environment asks for it."""
    hooks.close()
    cycles = int(os.environ.get("OVERSPILL_TEST_TRAINER_DELAY_US") or 0) * CYCLES_PER_MICROSECOND
    if not cycles or not torch.cuda.device_count():
        return

    def hold_up(*_):
        if torch.cuda.is_initialized():  # Starting CUDA here would be too soon for some tests.
            torch.cuda._sleep(cycles)

    def after_forward(module, args, output):
        hold_up()
        for leaf in tree_leaves(output):
            if type(leaf) is torch.Tensor and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(hold_up)

    hooks.enter_context(module.register_module_forward_pre_hook(hold_up))
    hooks.enter_context(module.register_module_forward_hook(after_forward))
