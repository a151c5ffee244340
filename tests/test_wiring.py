"""What no import error would report: paths and names in strings, and rules that never register."""

import ast
import inspect
import os
import pickle
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import scipy.special.cython_special

import flattape as ft
from flattape.eager.values import dispatch
from flattape.eager.values.labelled import ELEMENTWISE_METHODS
from flattape.lifting.bytecode import tables
from flattape.lifting.hooks import calls
from flattape.lifting.substitutes import for_methods, for_pandas
from flattape.native.runtime import requests
from flattape.origins import is_ours
from flattape.registry import Table, Upcall, if_present
from flattape.replay.capture import callees
from flattape.replay.capture.substitutes.table import SUBSTITUTES
from flattape.replay.symbols import symbol

PACKAGE = Path(ft.__file__).parent
TABLES = {
    "eager rules": dispatch.RULES,
    "choosers by callable": calls.BY_CALLABLE,
    "choosers by type": calls.BY_TYPE,
    "choosers by owner": for_methods.BY_OWNER,
    "choosers by module": calls.BY_MODULE,
    "hooks": tables.HOOKS,
    "shortcuts": tables.SHORTCUTS,
    "symbolic rules": symbol.RULES,
    "symbolic substitutes": SUBSTITUTES,
    "symbolic transforms": callees.TRANSFORMS,
}


def name_of_key(key):
    if isinstance(key, tuple):
        return ".".join(map(name_of_key, key))
    return (key if isinstance(key, str) else key.__name__).replace(" ", "-")


def pinned_keys():
    text = (Path(__file__).parent / "support/rule_keys.txt").read_text(encoding="utf-8")
    return {table: set(keys.split()) for table, keys in re.findall(r"\[(.*)\]([^[]*)", text)}


def run(code, folder, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)


@pytest.mark.parametrize("table", TABLES)
def test_no_table_has_lost_a_key(table):
    assert pinned_keys()[table] - set(map(name_of_key, TABLES[table])) == set()


def test_importing_flattape_registers_every_rule():
    """No module that is loaded later, or never, has an entry for one of the tables."""
    code = """if True:
        import importlib, pkgutil, flattape
        from tests.test_wiring import TABLES
        before = list(map(len, TABLES.values()))
        for module in pkgutil.walk_packages(flattape.__path__, "flattape."):
            importlib.import_module(module.name)
        print(before == list(map(len, TABLES.values())))
    """
    assert run(code, Path(__file__).parents[1]) == "True\n"


ENTRIES = """if True:
    import importlib, pkgutil, sys, types
    if {backwards}:  # without the package's own `__init__`, and with the wiring last
        package = sys.modules["flattape"] = types.ModuleType("flattape")
        package.__path__ = [{folder!r}]
        names = [module.name for module in pkgutil.walk_packages(package.__path__, "flattape.")]
        for name in sorted(names, key=lambda name: (name != "flattape.wiring", name), reverse=True):
            importlib.import_module(name)
        package.__file__ = {folder!r} + "/__init__.py"
    from tests.test_wiring import TABLES, name_of_entry, name_of_key
    for table in TABLES.values():
        print(sorted((name_of_key(key), name_of_entry(entry)) for key, entry in table.items()))
"""


def name_of_entry(entry):
    if isinstance(entry, tuple):
        return [name_of_entry(part) for part in entry]
    entry = getattr(entry, "func", entry)
    return [str(getattr(entry, name, None)) for name in ("__module__", "__qualname__")]


def test_the_order_of_imports_changes_no_entry():
    forwards, backwards = (
        run(ENTRIES.format(backwards=flag, folder=str(PACKAGE)), Path(__file__).parents[1])
        for flag in (False, True)
    )
    assert forwards.splitlines() == backwards.splitlines()


def test_a_table_refuses_a_second_entry():
    table = Table()
    table.register("a", "b", "a")(abs)
    with pytest.raises(KeyError, match="already"):
        table.enter(["b"], max)
    with pytest.raises(TypeError):
        table.update(b=max)
    assert table == {"a": abs, "b": abs}


def test_every_request_has_a_handler():
    assert set(requests.handlers) == set(requests.Request)


def test_every_upcall_is_connected():
    modules = [module for name, module in list(sys.modules.items()) if is_ours(name)]
    upcalls = {x for module in modules for x in vars(module).values() if type(x) is Upcall}
    assert len(upcalls) >= 3 and all(upcall.is_connected for upcall in upcalls)
    with pytest.raises(RuntimeError, match="wiring"):
        Upcall("nothing").call()


def strings_in(folder):
    return {
        node.value
        for path in folder.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


def test_every_module_of_ours_that_a_string_names_exists():
    strings = strings_in(PACKAGE) | strings_in(Path(__file__).parent)
    names = {name for text in strings for name in re.findall(r"\bflattape(?:\.\w+)+", text)}
    assert len(names) > 3
    for name in names:
        pkgutil.resolve_name(name)


def test_every_module_of_a_library_that_a_string_names_exists():
    pattern = re.compile(r"(numpy|scipy|numba|pandas)(\.\w+)+")
    names = {*filter(pattern.fullmatch, strings_in(PACKAGE)), *calls.BY_MODULE}
    assert len(names) > 20
    for name in names - {"numba.dynamic.globals"}:  # a prefix of symbols in LLVM
        pkgutil.resolve_name(name)


@pytest.mark.parametrize(
    ("module", "name"), [(x, name) for x, names in calls.PRIVATE_NAMES.items() for name in names]
)
def test_a_private_name_finds_code_that_its_chooser_is_asked_about(module, name):
    found = inspect.unwrap(pkgutil.resolve_name(f"{module}:{name}"))
    if isinstance(found, type):  # a distribution
        found = inspect.unwrap(vars(found).get("_pdf") or vars(found)["_logpdf"])
    names = calls.PRIVATE_NAMES[found.__globals__["__name__"]]
    assert found.__qualname__ in names or found.__qualname__.rpartition(".")[0] in names


def test_a_name_that_is_missing_is_no_key():
    assert if_present("numpy.linalg.solve") == (np.linalg.solve,)
    for lost in ("lost", "_lost.name", "linalg.solve.lost"):
        assert if_present(f"numpy.{lost}") == ()


def test_no_private_name_of_numpy_or_scipy_is_needed():
    private = (
        r"^(from|import) (numpy|scipy)\b.*[ .]_[a-z]|(?<![\w.\"])(np|scipy|special)(\.\w+)*\._[^_]"
    )
    sources = {path.name: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    assert [name for name, text in sources.items() if re.search(private, text, re.M)] == []


@pytest.mark.slow
def test_lost_names_cost_only_their_rules():
    """The libraries' own code still reaches what has no rule now, and must be right or refused."""
    code = """if True:
        import pkgutil, numpy as np, scipy.stats
        resolve = pkgutil.resolve_name
        def lose(name):
            if "._" in name or name.endswith((".fix", ".rollaxis")):
                raise AttributeError(name)
            return resolve(name)
        pkgutil.resolve_name = lose
        import flattape as ft
        x = np.array([[0.2, 0.7, 0.4]])
        for f, slopes in [
            (lambda x: x * x, 2 * x),
            (lambda x: np.fix(x) + x, [[1, 1, 1]]),
            (lambda x: np.nanmedian(x, axis=1), [[0, 0, 1]]),
            (lambda x: np.linspace(0, x, 3), [[1.5, 1.5, 1.5]]),
            (lambda x: np.rollaxis(x, 1), [[1, 1, 1]]),
            (lambda x: x.clip(0.3, 0.5), [[0, 0, 1]]),
            (lambda x: scipy.stats.binom.pmf(1, 1, x), [[1, 1, 1]]),
        ]:
            try:
                print(np.allclose(ft.grad(lambda x: np.sum(f(x)))(x), slopes))
            except ft.FlattapeError:
                print("refused")
    """
    outcomes = run(code, Path(__file__).parents[1]).split()
    assert outcomes[0] == "True" and set(outcomes) == {"True", "refused"}


def test_the_methods_of_pandas_that_go_by_name_exist():
    pandas = pytest.importorskip("pandas")
    for name in ("dot", "__matmul__", *ELEMENTWISE_METHODS, *for_pandas._STORES):
        assert inspect.unwrap(getattr(pandas.DataFrame, name)).__module__ in calls.BY_MODULE
    assert {f.__globals__["__name__"] for f in (pandas.isna, pandas.notna)} <= {*calls.BY_MODULE}


def test_the_private_types_that_go_by_name_have_those_names():
    named = strings_in(PACKAGE)
    for example in (
        np.lib.stride_tricks.as_strided(np.ones(2)).base,
        numba.njit(lambda: np.ones(2))().base,
        scipy.special.cython_special.gamma,
    ):
        names = {cls.__name__ for cls in type(example).__mro__}
        assert names & named - {"object"}


def test_a_changed_derivative_changes_the_key_of_the_disk_cache(tmp_path):
    """The key covers the whole package, however deep the file that computes it lies."""
    copy = shutil.copytree(PACKAGE, tmp_path / "flattape")
    code = """if True:
        import numba
        from flattape.native.cache.sources import Sources
        print(Sources(numba.njit(lambda: 1.0), ()).key())
    """
    before = run(code, tmp_path)
    assert len(before.strip()) == 64 and run(code, tmp_path) == before
    with open(copy / "ops/phrases.py", "a", encoding="utf-8") as file:
        file.write("# An edit.\n")
    assert run(code, tmp_path) != before


def test_cloudpickle_is_told_from_pickle_however_deep_the_call(tmp_path):
    """Only cloudpickle sends a script's function whole, so only its bytes load in this process."""
    code = """if True:
        import cloudpickle, pickle, flattape as ft
        @ft.grad
        def slope(x):
            return x * x
        @ft.custom_vjp
        def double(x):
            return 2 * x
        assert pickle.loads(pickle.dumps(slope)) is slope
        assert pickle.loads(pickle.dumps(double)) is double
        print(cloudpickle.dumps((slope, double)).hex())
    """
    slope, double = pickle.loads(bytes.fromhex(run(code, tmp_path)))
    assert (slope(3.0), double(4.0)) == (6.0, 8.0)
