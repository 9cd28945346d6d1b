"""These marks put a test, or one case of it, on a GPU. `make test-gpu` runs those."""

import pytest
import torch

NEEDS_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA, and `-m gpu`")]
NEEDS_MPS = [pytest.mark.gpu, pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")]
CUDA, MPS = pytest.param("cuda", marks=NEEDS_CUDA), pytest.param("mps", marks=NEEDS_MPS)
