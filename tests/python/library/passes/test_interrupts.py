"""Ctrl-C, at every place where it can land."""

import functools
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import torch

import overspill
from library.passes.test_threads import Chain, in_a_thread
from processes import free_port, in_processes
from twins import Twins

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupt(work, places):
    """Raises at those of the package's calls and returns. Gives the exception, if it came."""
    count, places = itertools.count(), list(places)

    def watch(frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith("overspill.")
        if ours and event in ("call", "c_return") and next(count) == places[0]:
            del places[0]
            if places:
                sys.settrace(watch_again)  # Python removes a profiler that raises.
            raise KeyboardInterrupt

    def watch_again(*_):
        sys.settrace(None)
        sys.setprofile(watch)

    sys.setprofile(watch)
    try:
        work()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
        sys.settrace(None)
    return None


class Job:
    """At a rate of 0, so that a step which may or may not have been taken changes no gradient."""

    def __init__(self):
        twins = Twins(Chain(blocks=2), lr=0, device="cpu", weights="host")
        self.model, self.engine, self.optimizer = twins.model, twins.engine, twins.optimizer
        self.parameters = list(self.model.parameters())
        self.loss(twins.reference).backward()
        self.norm = torch.nn.utils.clip_grad_norm_(twins.reference.parameters(), 1).item()

    def loss(self, model=None):
        model = self.model if model is None else model
        return model() + model.blocks[1].bias.square().sum()

    def require_working(self, *, elsewhere=False):
        def check():
            self.optimizer.zero_grad()
            self.loss().backward()
            norm = self.engine.clip_grad_norm_(1).item()
            self.optimizer.step()
            return norm

        assert (in_a_thread(check) if elsewhere else check()) == pytest.approx(self.norm, rel=1e-5)
        assert all(a is b for a, b in zip(self.model.parameters(), self.parameters, strict=True))
        assert torch.is_autocast_cache_enabled()


def test_zero_grad_is_enough_wherever_ctrl_c_lands():
    job = Job()

    def step():
        job.loss().backward()
        job.optimizer.zero_grad()
        job.loss().backward()
        job.engine.clip_grad_norm_(1)
        job.optimizer.step()

    for place in itertools.count():
        # The exception stays alive, with its frames, as in a notebook.
        if (error := interrupt(step, [place])) is None:
            break
        job.require_working(elsewhere=place % 4 == 0)
        del error
    assert place > 500


def test_ctrl_c_leaves_no_weight_lent():
    torch.compiler.reset()
    job = Job()
    job.model.compile(backend="aot_eager")
    job.require_working()
    for place in itertools.count(step=5):
        if (error := interrupt(lambda: job.loss().backward(), [place])) is None:
            break
        job.require_working()
        del error
    assert place > 300


def test_a_second_ctrl_c_may_land_in_the_cleanup():
    job = Job()
    for first, gap in itertools.product(range(0, 600, 23), range(1, 9)):
        interrupt(lambda: job.loss().backward(), [first, first + gap])
        job.require_working()


def test_zero_grad_is_enough_after_ctrl_c_in_a_step_inside_backward():
    job = Job()
    for place in itertools.count(step=3):
        loss = job.loss()
        if not interrupt(lambda loss=loss: job.optimizer.backward_and_step(loss), [place]):
            break
        job.require_working()
    assert place > 100


def wait_for_the_other_rank(wait, scratch):
    if os.environ["RANK"] == "1" and wait != "in the engine":
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if wait == "at the launcher's store":
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    call = functools.partial(overspill.offload, Chain(blocks=2), device="cpu")
    if wait == "in the engine":
        call = functools.partial(call().mean, 0)
        while os.environ["RANK"] == "1":
            time.sleep(0.1)
            if (scratch / "ended").exists():
                os._exit(0)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    (scratch / "ended").touch()


@pytest.mark.parametrize("wait", ["at the start", "at the launcher's store", "in the engine"])
def test_ctrl_c_ends_the_wait_for_another_rank(wait, scratch):
    in_processes(2, wait_for_the_other_rank, wait, scratch)
