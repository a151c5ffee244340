"""The rows for entropies, divergences and robust losses."""

from scipy import special

from flattape.ops.op import POSITIVE, REALS, Interval, Op, from_scipy
from flattape.ops.phrases import close_to, log_ratio, over

_LOG_RATIO = f"(0 if x == 0 and y == 0 else {log_ratio('x', 'y')})"
_RADIUS = "hypot(x, y)"
_EXCESS = f"(y * (y / ({_RADIUS} + x)))"  # the radius less x, without the cancellation

# fmt: off
ROWS = [
    Op("xlogy", special.xlogy, ["log(y)", over("x", "y")], [REALS, POSITIVE],
       llvm=from_scipy("xlogy"), cuda="0 if x == 0 and y == y else x * log(y)",
       quotients={1: ("x", "y")}),
    Op("xlog1py", special.xlog1py, ["log1p(y)", over("x", "1 + y")], [REALS, Interval(-1.0)],
       llvm=from_scipy("xlog1py"), cuda="0 if x == 0 and y == y else x * log1p(y)",
       quotients={1: ("x", "1 + y")}),
    Op("entr", special.entr, ["-1 - log(x)"], [POSITIVE],
       cuda="-inf if x < 0 else 0 if x == 0 else -x * log(x)"),
    Op("rel_entr", special.rel_entr, [f"1 + {_LOG_RATIO}", f"-{over('x', 'y')}"],
       [POSITIVE, POSITIVE], quotients={1: ("-x", "y")}),
    Op("kl_div", special.kl_div,
       [_LOG_RATIO, f"(y - x) / y if {close_to('x', 'y')} else 1 - {over('x', 'y')}"],
       [POSITIVE, POSITIVE]),
    Op("huber", special.huber,
       ["absolute(y) - x if absolute(y) > x else 0", "x * sign(y) if absolute(y) > x else y"],
       [POSITIVE, REALS],
       cuda="inf if x < 0 else 0.5 * y * y if absolute(y) <= x else x * (absolute(y) - 0.5 * x)"),
    Op("pseudo_huber", special.pseudo_huber,
       [f"0 if {_RADIUS} == 0 else {_EXCESS} * ({_EXCESS} / {_RADIUS})",
        f"0 if {_RADIUS} == 0 else x * (y / {_RADIUS})"],
       [POSITIVE, REALS]),
]
# fmt: on
