"""Finds the C++ tapes, and compiles each into a library that is kept outside the repository."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOURCES = Path(__file__).parent / "cpp"
# With hidden symbols, a shared library reaches its globals as directly as a program does.
FLAGS = ["-std=c++17", "-O3", "-march=native", "-DNDEBUG", "-fvisibility=hidden", "-fno-plt"]
FLAGS += ["-shared", "-fPIC", "-w"]
STAN_MATH = "bin/cmdstan/stan/lib/stan_math"


class MissingError(Exception):
    """Says how to get what is missing."""


def find(prefix, file, remedy):
    """The first installation folder that holds `file`."""
    for root in filter(None, (prefix, os.environ.get("CONDA_PREFIX"), "/usr/local", "/usr")):
        if Path(root, file).exists():
            return Path(root).resolve()
    raise MissingError(f"{remedy}, then activate that environment or pass --prefix")


def linked(root, library):
    """The system's own folders are left to the compiler, whose order of search matters."""
    folders = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    return [*(folders if root != Path("/usr") else []), "-Wl,--as-needed", f"-l{library}"]


def stan(prefix):
    remedy = "install conda-forge's cmdstan and tbb-devel"
    math = find(prefix, STAN_MATH, remedy) / STAN_MATH
    folders = "eigen_*", "boost_*", "sundials_*/include", "sundials_*/src/sundials"
    bundled = [path for name in folders for path in math.glob(f"lib/{name}")]
    flags = ["-D_REENTRANT", "-DTBB_INTERFACE_NEW", *(f"-I{path}" for path in (math, *bundled))]
    tbb = find(prefix, "include/oneapi/tbb.h", remedy)
    return math / "stan/math/version.hpp", [*flags, *linked(tbb, "tbb")]


def cppad(prefix):
    header = "include/cppad/configure.hpp"
    root = find(prefix, header, "install conda-forge's cppad")
    return root / header, linked(root, "cppad_lib")


def adolc(prefix):
    header = "include/adolc/internal/adolc_settings.h"
    try:
        root = find(prefix, header, "")
    except MissingError:
        raise MissingError("apt-get install libadolc-dev, or pass --prefix") from None
    return root / header, linked(root, "adolc")


def build(name, prefix):
    """The path of the library, and the seconds that it took to compile, now or earlier."""
    version, flags = {"stan": stan, "cppad": cppad, "adolc": adolc}[name](prefix)
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise MissingError("install a C++ compiler, or set CXX")
    source = SOURCES / f"{name}.cpp"
    # The macros name the compiler's version, and what `native` means on this processor.
    macros = subprocess.check_output([*compiler, "-march=native", "-dM", "-E", "-xc++", os.devnull])
    key = hashlib.sha256(repr((FLAGS, flags, sorted(macros.splitlines()))).encode())
    for file in (source, SOURCES / "functions.hpp", version):
        key.update(file.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flattape-bench")
    library = folder / f"{name}-{key.hexdigest()[:16]}.so"
    seconds = library.with_suffix(".seconds")
    if not (library.exists() and seconds.exists()):
        print(f"Compiling {source.name} into {folder}", file=sys.stderr, flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            start, out = time.perf_counter(), Path(scratch, library.name)
            subprocess.run([*compiler, *FLAGS, source, "-o", out, *flags], check=True)
            seconds.write_text(str(time.perf_counter() - start))
            out.replace(library)
    return library, float(seconds.read_text())
