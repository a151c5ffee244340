import atexit
import gc
import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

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
