"""Records a call for a transform, and has its derivative hold at ties too, or raises."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from flattape.config import current_settings
from flattape.errors import ON_PURPOSE, NotRepeatableError, TieError, describe, name_of
from flattape.tape import ties
from flattape.tape.recording import refused, running
from flattape.tape.ties import Ties, TieType
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.linearize import Purpose, linearize
from flattape.transforms.core.results import Linearization
from flattape.transforms.core.user_code import Function
from flattape.transforms.ties.judging import Finding, Mend, judge
from flattape.transforms.ties.ladder import Ladder
from flattape.transforms.ties.mended import mended
from flattape.transforms.ties.motion import generic
from flattape.transforms.ties.reruns import PERSISTENT, Call, Reruns, Run, suspects_in
from flattape.transforms.ties.staircases import is_a_staircase
from flattape.transforms.ties.state import State, identity_of, is_drawing, learn

AS_RUN = "For the derivative of the path taken, use config(probe=False)."
_SAME = 1e-12  # two runs' results that differ by less, beside their size, repeat


class Verdict(NamedTuple):
    """A call whose derivative can be trusted."""

    linear: Linearization
    is_harmless: bool  # whether the same ties, at the same sites, would never need a probe


def settled(
    function: Function,
    args: tuple[object, ...],
    argnums: Argnums,
    kwargs: dict[str, object] | None = None,
    has_aux: bool = False,
) -> Linearization:
    """Record a call as `linearize` does, and probe it if its path may mislead."""
    if not current_settings().probe:
        return linearize(function, args, argnums, kwargs, has_aux, Purpose.TRANSFORM)
    identity, before = identity_of(function), None
    if (draws := is_drawing.get(id(identity))) is not False:
        before = State((function, args, kwargs), with_objects=draws is None)
    linear = linearize(function, args, argnums, kwargs, has_aux, Purpose.TRANSFORM)
    if draws is None and before is not None:
        learn(identity, before)
    if not linear.recording.has_ties():
        return linear
    try:
        return settle(linear, Call(function, args, argnums, kwargs, has_aux), before).linear
    except BaseException:
        linear.recording.release()
        raise


def settle(first: Linearization, call: Call, before: State | None) -> Verdict:
    """Probe a recorded call if it has suspects. `before` is what is known of the state it began in.

    If the verdict has a new tape, that one holds the first.
    """
    seen, count = ties.verdicts.get(), None
    try:
        verdict, margins = _settle(first, call, before), first.recording.margins
        if verdict.is_harmless:
            count = sum(x.n_notes for x in margins.values()) + len(margins.unweighed)
        return verdict
    finally:
        if seen is not None and count != 0:
            seen.append(count)


def _settle(first: Linearization, call: Call, before: State | None) -> Verdict:
    suspects = suspects_in(first) if first.inputs.size and first.outputs.size else []
    if not suspects:
        return Verdict(first, True)
    if ties.is_harmless(signature := _signature(call.function, first, suspects)):
        return Verdict(first, True)
    is_drawing.pop(id(identity_of(call.function)), None)  # its next call may well be on the tie too
    reruns, mend = Reruns(call, first, before), None
    try:
        mend, is_harmless = _probe(reruns, suspects, call.function)
        if is_harmless:
            ties.remember_as_harmless(signature)
        return Verdict(mended(reruns.first, mend) if mend else first, is_harmless)
    finally:
        reruns.restore()
        reruns.release(but=[*mend.fine, *mend.coarse] if mend else [])


def pass_on_ties(linear: Linearization) -> None:
    """Give the suspects of a block's own recording to the recording around it."""
    if (around := running.get()) and around.settings.probe:
        for suspect in suspects_in(linear):
            for level in around.levels():
                level.margins.add_unweighed(suspect)


def _signature(function: Function, linear: Linearization, suspects: Sequence[Ties]) -> int:
    sites = frozenset((*x[:3], x.line) for x in suspects)
    return hash((identity_of(function), linear.inputs.size, sites)) | 1


def _probe(reruns: Reruns, suspects: list[Ties], function: Function) -> tuple[Mend | None, bool]:
    """Return the probes that mend the derivative if any must, and whether the ties are harmless."""
    first, may_forget = reruns.first, True
    if any(x.type is TieType.TEXT for x in suspects):
        if _repeats(first, reruns.at(0.0, alters_text=True)) or not _repeats(first, reruns.at(0.0)):
            suspects = [x for x in suspects if x.type is not TieType.TEXT]
        may_forget = dict not in map(type, reruns.changed or ())  # it may be a cache
    if persistent := [x for x in suspects if x.type in PERSISTENT]:
        if is_a_staircase(reruns, persistent):
            _refuse_staircase(persistent)
        suspects, may_forget = [x for x in suspects if x.type is not TieType.SEARCH], False
    if not suspects or ties.is_harmless(rest := _signature(function, first.linear, suspects)):
        return None, may_forget
    found = judge(ladder := Ladder(reruns, first, suspects))
    if found in (Finding.CONFIRMED, Finding.VALID) and ladder.keeps_its_ties():
        ties.remember_as_harmless(rest)
        return None, may_forget
    if found in (Finding.STUCK, Finding.CONFIRMED):
        return None, may_forget and found is Finding.STUCK
    is_repeatable = type(found) is Mend and not reruns.changed  # two steps have agreed
    if not is_repeatable and not _repeats(first, again := reruns.at(0.0)):
        if not _stands_again(reruns, again):
            _refuse_unrepeatable(function, suspects)
        return None, False
    if found is Finding.UNSETTLED:
        cause = "The input lies on the edge of a branch, and the derivatives nearby have no limit."
        fix = f"Move off that point, or give this step a rule with custom_vjp.\n{AS_RUN}"
        raise refused(TieError(describe(cause, fix, suspects[0].line)))
    return found if type(found) is Mend else None, False


def _repeats(first: Run, again: Run | None) -> bool:
    """Say whether two runs at one point have the same results and the same gradient."""
    if again is None:
        return False
    weights = generic(len(first.values), 3)
    pairs = (first.values, again.values), (first.gradient(weights), again.gradient(weights))
    return all(np.allclose(a, b, _SAME, 0.0, equal_nan=True) for a, b in pairs)


def _stands_again(reruns: Reruns, again: Run | None) -> bool:
    """Say whether a run from a later state can be repeated, has ties too, and needs no mending."""
    if again is None or not again.suspects or not _repeats(again, reruns.at(0.0)):
        return False
    return judge(Ladder(reruns, again, again.suspects)) in (Finding.CONFIRMED, Finding.VALID)


def _refuse_staircase(suspects: Sequence[Ties]) -> NoReturn:
    blamed = max(suspects, key=lambda x: x.type)
    if blamed.type is TieType.TEXT:
        cause = "A traced value became text or was rounded here, and the result depends on that."
        fix = f"Pass the value itself, or turn the cache off while differentiating.\n{ON_PURPOSE}"
    else:
        cause = "A search decides the result by comparisons alone, which drops its derivative."
        fix = (
            "End it with a Newton step, or use flattape's root, a rule from custom_vjp, or "
            f"by_differences for code that you cannot edit.\n{AS_RUN}"
        )
    raise refused(TieError(describe(cause, fix, blamed.line)))


def _refuse_unrepeatable(function: Function, suspects: Sequence[Ties]) -> NoReturn:
    cause = (
        f"The input lies on the edge of a branch, so {name_of(function)} was run again, and gave "
        "another result."
    )
    fix = f"Have it follow from its arguments, and draw from a seeded generator.\n{AS_RUN}"
    raise refused(NotRepeatableError(describe(cause, fix, suspects[0].line)))
