"""Seeded random Numba programs: the twin against the plain call and against the eager recorder.

For a long run: python -m tests.support.fuzzing --first 0 --count 500
"""

import argparse
import math
import random
import re
import sys
import textwrap
from collections import Counter
from functools import cache

import numpy as np
from numba import njit, vectorize

import flattape as ft

N = 36  # long enough for a vector loop and its remainder
SIZE, INPUTS = 12, 24  # for each program
RAISED = (ValueError, ArithmeticError)  # on purpose


def forms(text):
    return re.split(r" \| |\n", textwrap.dedent(text).strip())


# `$e` is a form from GRAMMAR["e"], and each `$e1` in one form is the same one. `$B` is a block.
# Values stay moderate, so that rounding does not grow. The array `ramp` breaks the ties of
# reductions and sorts, and no input lies on a bound of `clip`: there the recorders may differ.
GRAMMAR = {
    "v": forms("a | b | c"),
    "i": forms("0 | 1 | 2 | 3 | -1 | i | (3 * i + 1) % n"),
    "k": forms("1.0 | 1.0 | 0.0 | -0.0 | -1.0 | 0.5 | 2.0"),
    "p": forms("$v | $v | w[$i] | work[$i]"),
    "l": forms("$p | $p | x[$i] | x[$i] | x[$i] | data[$i]"),
    "A": forms("x | x | w | w | work | data | x[::-1]"),
    "W": forms("w | work"),
    "f": forms("sin | cos | tanh | atan | asinh | fabs"),
    "u": forms("sin | cos | tanh | arctan | arcsinh | abs | sign | negative | floor | ceil | rint"),
    "g": forms("maximum | minimum | fmax | fmin | copysign | logaddexp | logaddexp2 | hypot"),
    "e": forms("""
        $l | $l | $l * $l | ($e + $e) | ($e - $l) | $e * $l | $e * $k | ($e + $k) | -$e
        $e / (2.0 + np.cos($e)) | math.$f($e) | np.$u($l) * $l | np.$g($l, $e) | abs($l)
        np.sign($l) * $e | math.copysign($e, $l) | ($e if $c else $e) | ($c) * $e
        min($l, $e) | max($e, $l) | ($l) ** 2 | ($l) ** 3 | (1.5 + np.sin($e)) ** $l
        ($l % 0.77) | ($l % 1.0) | np.fmod($l, 0.5) | ($l // 0.5) * $l | np.trunc($l) * $l
        int($l) * $e | math.floor($l) * $e | round($l) * $l | $A[int(np.floor(3.0 * $l)) % n]
        math.$exp(np.sin($e)) | np.$exp(np.sin($e)) | np.exp2($l) | math.erf($e) | math.erfc($e)
        math.$log(2.0 + np.sin($e)) | np.$log(2.0 + np.sin($e)) | np.cbrt(2.0 + np.sin($e))
        np.$arc(0.9 * np.sin($e)) | math.acosh(2.5 + np.sin($e)) | math.gamma(2.0 + np.sin($e))
        math.lgamma(2.0 + np.sin($e)) | math.atan2($e, 2.0 + np.sin($e)) | math.hypot($l, $l)
        np.sqrt($l1 * $l1 + $l2 * $l2) | math.ldexp($e, -1) | math.frexp(x[$i])[0] | np.square($l)
        np.radians($e) | np.sinc($l) | np.reciprocal(2.0 + np.sin($e)) | np.power($l, 2.0)
        ramped($e, $l) | ordered($l, $l)[0] | power($l, 3) | first_above($A, $l) | ($l, $e)[i % 2]
        """),
    "exp": forms("exp | expm1 | sinh | cosh | tan"),
    "log": forms("log | log2 | log10 | log1p | sqrt"),
    "arc": forms("arcsin | arccos | arctanh"),
    "c": forms("""
        $l == $k | $l != $k | $l == $l | $l < 0 | $l >= 0.0 | $l <= $k | $e > $l + 0.0123
        np.signbit($l) | np.signbit(x[$i]) | math.copysign(1.0, $l) < 0 | np.sign($l) == 1
        not $l | ($c and $c) | ($c or $c) | -1.0 <= $l < 1.0 | int($l) == 1 | $test($bad)
        """),
    "test": forms("np.isnan | np.isinf | np.isfinite | math.isnan | math.isinf | math.isfinite"),
    "bad": forms("""
        np.log(x[$i]) | np.sqrt(x[$i] - 0.25) | np.divide($l, x[$i]) | np.arctanh(x[$i])
        $l * np.inf | $l + np.nan | np.exp(800.0 * np.sign(x[$i])) * $l
        """),
    "Bad": forms("np.log(x) | np.sqrt(x - 0.25) | $A / x | $A / data | np.arctanh(x)"),
    "M": forms("$A < 0 | $A == $k | $A != $A | np.signbit($A) | x >= data"),
    "E": forms("""
        $A * $l + $A | np.$u($A) * $A | np.$g($A, $A) | np.$g($A, $l) | np.where($M, $A, $A * $l)
        $A.astype(np.int64) * $A | $A[np.floor(3.0 * $A).astype(np.int64) % n] | $A ** 2 - $A % 1.0
        np.clip($A, -0.61, 0.83) | np.cumsum($A) / n | np.roll($A, 2) | np.full(n, $e) * $A
        np.concatenate(($A[5:], $A[:5])) | $A.copy().reshape(6, 6).T.flatten() | np.$exp(np.sin($A))
        """),
    "r": forms("""
        np.sum($E) / n | np.mean($A * $A) | np.var($A + ramp) | np.std($A + ramp) | $A[:4].prod()
        ($A + ramp).max() | np.min($A + ramp) | x[np.argmax($A + ramp)] | $A[$M].sum() / n
        np.sum($A.copy().reshape(6, 6), axis=0)[i % 6] | np.nansum(np.sqrt(x - 0.25)) / n
        """),
    "exit": forms("""
        return s + $e | return s * $l | raise ValueError("stop") | raise ArithmeticError(x[$i], i)
        """),
}
# Beside a comprehension, Numba can lose writes through `w.reshape`, but not through `np.reshape`.
STATEMENTS = forms("""
    $p = 2.0 * np.sin($e) | $p = np.tanh($e + $e) | s += np.sin($e * $e) | s += $r | $v = x[$i]
    $p = $l | $p *= np.cos($e) | $p -= np.tanh($e) | a, b, c = b, c, a | $p1, $p2 = $p2, $p1
    a, b = ordered($l, $l) | w, work = work, w | s += damp($W, $l) | w = np.tanh($E)
    $W[:] = np.sin($E) | $W *= np.cos($A * $l) | $W1[1:] = $W1[:-1].copy() | $W[$M] = $l
    view = $W[1::2]; view *= np.cos($e); view[0] = $l | view = $W[::-1]; view[2:5] += np.sin($e)
    m = np.reshape($W, (6, 6)); m[i % 6] *= 0.5; m.T[1, 2] = $l; m[:, 3] = x[:6]
    np.sin(x * $l, $W)
    items = [$l, $e]; items.append($l); items.reverse(); s += items.pop() * items[i % 2]
    s += sum([np.sin(z * $l) for z in ($l, $l, $l)]) | t, u = divmod($l, 0.5); s += t * $l + u
    t = x[$i]; s += t * $l if t == 1.0 else $e | t = $bad; s += np.tanh(t) if np.isfinite(t) else $e
    y = $Bad; w = np.where(np.isfinite(y), np.tanh(y), $A) | if $c: {$B} else: {$B} | if $c: {$B}
    y = $Bad; y[np.isnan(y)] = $l; y[np.isinf(y)] = $k; s += np.arctan(y).mean()
    t = $bad; if math.isnan(t) or math.isinf(t): {t = $l} $p = np.arctan(t)
    if $l1 == $k: {s += $l1 * $e} | t, u = x[$i], x[$i]; if t == u: {s += t * np.sin(u + $l)}
    t = $l; if t != $k: {$B} else: {s += np.exp(t) * $l} | if x[$i] == $k and $c: {$exit}
    y = np.empty(n); for i in range(n): {y[i] = np.sin($e)} w = y
    y = np.empty_like(x); y[:9] = $l; y[9:] = $A[9:]; s += np.mean(y * $A)
    for i in range(n): {s += $e * $A[i] / n} | for i in range(n): {$W[i] = np.tanh(x[i] * $l + $l)}
    for i in range(n): {if x[i] == $k: {s += x[i] * $l} elif np.signbit(x[i]): {s -= x[i] / n}}
    for i in range(3): {$B} | for i in range(2, -1, -1): {if $c: {continue} $B; if $c: {break}}
    for i in range(n): {if x[i] == $k: {break} if $c: {continue} s += $e / n} else: {$B}
    for i, (t, u) in enumerate(zip($A, $A)): {s += (t * u if t <= u else t - $l) / n}
    x[$i] = $l | x[4:8] *= np.cos($e) | x[$i1], $p1 = $p1, x[$i1] | x[20:] = np.sin($W[:16] * $l)
    t = 1.0 + abs($l); while t > 0.3: {t *= 0.6; s += t * $l}
    for i in range(2): {j = 0; while j < 4 and $c: {j += 1; $v = np.sin($e)}}
    """)
# Calls to BLAS, LAPACK and Numba's own routines. `square` is well conditioned.
LIBRARY = forms("""
    s += np.dot($A[:4].copy(), $A[2:6].copy()) | s += ($A * $l) @ ($A + 0.0) / n
    w[:3] = np.sin(square($A) @ $A[:3].copy()) | s += np.dot(square($A), square($A).T)[1, i % 3] / 9
    $W[:3] = np.linalg.solve(square($A), $A[3:6].copy()) | s += np.linalg.det(square($A)) / 64
    m = square($A); s += np.linalg.cholesky(m + m.T)[2, i % 3] | s += np.linalg.norm($A[:5] * $l)
    s += np.linalg.norm(square($A)) | s += np.interp($l, np.linspace(-1.0, 1.0, 5), $A[:5])
    w = np.interp($A, np.arange(5.0) - 2.1 + 0.2 * np.sin(x[:5]), $A[:5]) | w = np.sort($A + ramp)
    w = np.tanh(blend($A, $A)) | s += blend($A, $l).mean()
    """)
HELPERS = """
def ramped(t, u): {if t == 1.0: {return t * u} return u if t < 0 else np.sin(t) * u}
def ordered(t, u): {return (t, u) if t <= u else (u, t)}
def power(t, k): {if k == 0: {return 1.0} return t * power(t, k - 1)}
def first_above(y, t): {for u in y: {if u > t: {return u * t}} return t}
def damp(y, t): {for i in range(1, len(y)): {y[i] = 0.5 * y[i] + 0.3 * np.sin(y[i - 1] + t)}
return y[-1]}
def square(y): {return np.sin(y[:9]).reshape(3, 3) + 4.0 * np.eye(3)}
def blend(t, u): {return t * u if t == 1.0 or u < 0 else math.sin(t) + u}
"""
PROGRAM = """
def f(x, data, work): {n, i, s, a, b, c, w = len(x), 0, 0.0, x[0], x[1], x[2], x[::-1].copy()
BODY
for i in range(n): {s += (w[i] + 0.7 * work[i]) * np.cos(i + x[i])}
if $l == $k: {$exit}
return s + a * b + np.sin(c)}
"""


def indented(text):
    """Python, from lines that are split at semicolons and whose blocks are in braces."""
    lines, depth = [], 0
    for piece in map(str.strip, re.split(r"([{};\n])", text)):
        depth += (piece == "{") - (piece == "}")
        if piece not in "{};":
            lines.append("    " * depth + piece + "\n")
    return "".join(lines)


def generate(seed, size=SIZE, library=True):
    rng, statements = random.Random(seed), STATEMENTS + (LIBRARY if library else [])

    def expand(form, depth):
        chosen = {}

        def fill(match):
            name, number = match.groups()
            if not (number and match[0] in chosen):
                choices = statements if name == "B" else GRAMMAR[name]
                if depth >= 2:  # end the recursion
                    choices = [c for c in choices if not re.search(rf"\${name}\b", c)]
                chosen[match[0]] = expand(rng.choice(choices), depth + 1 + (name == "B"))
            return chosen[match[0]]

        return re.sub(r"\$([A-Za-z]+)(\d?)", fill, form)

    body = "\n".join(expand(form, 0) for form in rng.sample(statements, size))
    return indented(expand(PROGRAM, 0).replace("BODY", body))


def inputs(seed):
    """From wholly generic to wholly exact and repeated values."""
    rng = random.Random(seed)
    for share in [0.0, 0.3, 0.6, 1.0] * (INPUTS // 4):
        exact = [0.0, -0.0, 1.0, 1.0, -1.0, 0.5, 2.0, rng.uniform(-2, 2)]
        pick = [rng.random() < share for _ in range(3 * N)]
        values = [rng.choice(exact) if is_exact else rng.uniform(-2, 2) for is_exact in pick]
        yield np.reshape(values, (3, N))


@cache
def helpers(jit):
    names = {"np": np, "math": math, "ramp": 1e-3 * np.sqrt(np.arange(N) + 0.1)}
    defined = {}
    exec(indented(HELPERS), names, defined)
    blend = (vectorize if jit else np.vectorize)(defined.pop("blend"))
    names.update({name: njit(f) if jit else f for name, f in defined.items()}, blend=blend)
    return names


def build(source, jit):
    names = dict(helpers(jit))
    exec(source, names)
    return njit(names["f"]) if jit else names["f"]


class Outcome:
    def __init__(self, function, point):
        arguments = [row.copy() for row in point]
        self.error, self.value, self.gradient = None, 0.0, None
        try:
            with np.errstate(all="ignore"):
                result = function(*arguments)
            self.value, self.gradient = result if isinstance(result, tuple) else (result, None)
        except Exception as error:
            self.error = error
        self.arguments = np.array(arguments)

    def difference(self, other, tolerance):
        if plain(self.error) != plain(other.error):
            return f"exception: {plain(self.error)} for {plain(other.error)}"
        if not agree(self.value, other.value, tolerance):
            return f"value: {self.value!r} for {other.value!r}"
        for name, *pair in zip(("x", "data", "work"), self.arguments, other.arguments, strict=True):
            if not agree(*pair, 0.0 if name == "data" else tolerance):
                return f"argument {name}: {pair[0].tolist()} for {pair[1].tolist()}"
        return None


def plain(error):
    """Numba puts a float in an exception where NumPy puts an np.float64."""
    args = [float(a) if type(a) is np.float64 else a for a in getattr(error, "args", ())]
    return f"{type(error).__name__}{[(type(a).__name__, a) for a in args]}"


def agree(actual, expected, tolerance):
    """With no tolerance the bits must agree, which tells -0.0 from 0.0 and a handle from a NaN."""
    if not tolerance:
        return np.float64(actual).tobytes() == np.float64(expected).tobytes()
    scale = np.max(np.abs(expected), initial=1.0, where=np.isfinite(expected))
    return np.allclose(actual, expected, rtol=0.0, atol=tolerance * scale, equal_nan=True)


def check(source, points, counts):
    """The first disagreement, or None."""
    functions = [build(source, jit=False), build(source, jit=True)]
    functions += [ft.value_and_grad(f) for f in functions]
    # Small products are recorded as loops, which round otherwise than BLAS. All else is exact.
    rounding = 1e-12 if re.search(r"@|np\.dot|np\.linalg\.norm", source) else 0.0
    for point in points:
        with ft.config(probe=False):  # these points are on true steps, where only paths compare
            python, numba, eager, native = (Outcome(f, point) for f in functions)
        counts["inputs"] += 1
        faults = {
            "native": native.difference(numba, rounding),
            "eager": eager.difference(python, 1e-12),
        }
        if any(o.error and type(o.error) not in RAISED for o in (python, numba)):
            faults = {"invalid program,": f"{python.error!r} and {numba.error!r}"}
        elif numba.difference(python, 1e-10):
            counts["skipped"] += 1
        elif numba.error:
            counts["raised"] += 1
        elif not any(faults.values()):
            got, expected = native.gradient, eager.gradient
            counts["compared"] += 1
            counts["informative"] += bool(np.isfinite(expected).all() and expected.any())
            if not agree(got, expected, 1e-9):
                at = np.flatnonzero(~np.isclose(got, expected, 0.0, 1e-9, equal_nan=True))
                faults["gradient"] = f"at {at}: native {got[at]}, eager {expected[at]}"
        for side, fault in faults.items():
            if fault:
                return f"{side} {fault}\nx, data, work = np.array({point.tolist()})"
    return None


def run(seeds, size=SIZE, library=True):
    """Print each failing program, and return the counts."""
    counts = Counter(programs=0, failed=0, inputs=0, compared=0, informative=0, raised=0, skipped=0)
    for seed in seeds:
        source = generate(seed, size, library)
        counts["programs"] += 1
        if fault := check(source, inputs(seed), counts):
            counts["failed"] += 1
            print(f"seed {seed}: {fault}\n{source}", flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20, help="the number of programs")
    parser.add_argument("--size", type=int, default=SIZE, help="statements in each")
    parser.add_argument("--no-library", action="store_true", help="leave out the LIBRARY forms")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    totals = run(seeds, options.size, not options.no_library)
    print(", ".join(f"{count} {name}" for name, count in totals.items()))
    sys.exit(1 if totals["failed"] else 0)
