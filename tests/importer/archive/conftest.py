import pytest
import torch

import fxhlo


@pytest.fixture(scope="session")
def linear():
    return fxhlo.export(torch.nn.Linear(4, 3), (torch.ones(2, 4),), dynamic_shapes=[{0: "batch"}])


@pytest.fixture
def saved(linear, tmp_path):
    linear.save(tmp_path / "saved", (torch.ones(2, 4),))
    return tmp_path / "saved"
