import atexit
import gc
import os
import shutil
import tempfile
from importlib import import_module
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# The tests neither read nor fill the user's cache of twins.
os.environ["FLATTAPE_CACHE_DIR"] = tempfile.mkdtemp()
atexit.register(shutil.rmtree, os.environ["FLATTAPE_CACHE_DIR"], ignore_errors=True)

# Each core has a worker already, and the idle threads of BLAS would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Compiling makes millions of objects that stay alive, so collect less often.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# It would also draw the constants in our source, so that any edit changed the examples.
providers.is_local_module_file = lambda path: False


@pytest.fixture
def shim(monkeypatch):
    return import_module("tests.support.cuda_shim.levels").install_shim(monkeypatch)


@pytest.fixture(params=["shim", pytest.param("device", marks=pytest.mark.on_gpu)])
def cupy(request):
    if request.param == "shim":
        return request.getfixturevalue("shim")
    is_present = find_spec("cupy") and import_module("cupy").is_available()
    import_module("tests.support.cuda_shim.levels").need("device", is_present, "CuPy and a GPU")
    return import_module("cupy")
