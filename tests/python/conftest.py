import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture
def scratch():
    """A directory on a real drive, which /tmp often is not."""
    root = Path(os.environ.get("OVERSPILL_TEST_DIR", Path(__file__).parents[2] / "build"))
    root.mkdir(exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="scratch é ", dir=root))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def nvme(scratch):
    return {"weights": "nvme", "gradients": "nvme", "optimizer": "nvme", "nvme_dirs": [scratch]}


@pytest.fixture(params=[1, 2, 3], ids="{}ranks".format)
def ranks(request):
    return request.param
