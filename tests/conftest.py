import atexit
import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

# The tests neither read nor fill the user's cache of twins.
os.environ["FLATTAPE_CACHE_DIR"] = tempfile.mkdtemp()
atexit.register(shutil.rmtree, os.environ["FLATTAPE_CACHE_DIR"], ignore_errors=True)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
