"""Records a call for a transform, and has its derivative hold at ties too, or raises."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple, NoReturn

from flattape.config import current_settings
from flattape.errors import ON_PURPOSE, NotRepeatableError, TieError, describe, name_of
from flattape.tape import ties
from flattape.tape.recording import Recording, refused, running
from flattape.tape.ties import Ties, TieType
from flattape.transforms.core.argnums import Argnums
from flattape.transforms.core.linearize import Purpose, linearize
from flattape.transforms.core.results import Linearization
from flattape.transforms.core.user_code import Function
from flattape.transforms.ties.judging import Finding, Mend, judge
from flattape.transforms.ties.ladder import Ladder
from flattape.transforms.ties.mended import mended
from flattape.transforms.ties.reruns import PERSISTENT, Call, Reruns, Run, suspects_in
from flattape.transforms.ties.staircases import is_a_staircase
from flattape.transforms.ties.state import Saved, State, identity_of, learn, to_save

# The recordings of the twin that is waiting for a block, none of which need be `running`.
heirs: ContextVar[Sequence[Recording]] = ContextVar("heirs", default=())
AS_RUN = "For the derivative of the path taken, use config(probe=False)."


class Verdict(NamedTuple):
    """A call whose derivative can be trusted."""

    linear: Linearization
    is_harmless: bool  # whether the same ties, at the same sites, would never need a probe
    is_harmless_but_for_searches: bool = False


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
    if (saved := to_save.get(id(identity))) is not Saved.NOTHING:
        inputs = argnums.positions(len(args))  # the tape keeps those
        others = [x for i, x in enumerate(args) if i not in inputs] + [*(kwargs or {}).values()]
        large = others if saved in (None, Saved.ARGUMENTS) else ()
        before = State((function, others), saved is not Saved.GENERATORS, large=large)
    linear = linearize(function, args, argnums, kwargs, has_aux, Purpose.TRANSFORM)
    if saved is None and before is not None:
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
    to_save.pop(id(identity_of(call.function)), None)  # its next call may well be on the tie too
    reruns, mend = Reruns(call, first, before), None
    try:
        mend, may_forget = _probe(reruns, suspects, call.function)
        is_harmless = may_forget and all(x.type is not TieType.SEARCH for x in suspects)
        if is_harmless:
            ties.remember_as_harmless(signature)
        return Verdict(mended(reruns.first, mend) if mend else first, is_harmless, may_forget)
    finally:
        reruns.restore()
        reruns.release(but=[*mend.fine, *mend.coarse] if mend else [])


def pass_on_ties(linear: Linearization) -> None:
    """Give the suspects of a block's own recording to the recording around it."""
    around, levels = running.get(), heirs.get()
    if around and not (levels and levels[0].serial > around.serial):
        levels = around.levels()
    if levels and levels[0].settings.probe:
        for suspect in suspects_in(linear):
            for level in levels:
                level.margins.add_unweighed(suspect)


def _signature(function: Function, linear: Linearization, suspects: Sequence[Ties]) -> int:
    sites = frozenset((*x[:3], x.line) for x in suspects)
    return hash((identity_of(function), linear.inputs.size, sites)) | 1


def _probe(reruns: Reruns, suspects: list[Ties], function: Function) -> tuple[Mend | None, bool]:
    """Return the probes that mend the derivative if any must, and whether the ties are harmless.

    That says nothing of the searches among them, to which another input may give more weight.
    """
    first, may_forget = reruns.first, True
    if any(x.type is TieType.TEXT for x in suspects):
        is_unread = first.is_repeated_by(reruns.at(0.0, alters_text=True))
        # The unaltered run comes last, so that files end with the true numbers.
        if not first.is_repeated_by(reruns.at(0.0)) or is_unread:
            suspects = [x for x in suspects if x.type is not TieType.TEXT]
        may_forget = not reruns.after.may_hold_a_cache()
    if persistent := [x for x in suspects if x.type in PERSISTENT]:
        _check_no_staircase(reruns, persistent)
        searches = {x.site for x in persistent if x.type is TieType.SEARCH}
        suspects = [x for x in suspects if x.site not in searches]  # a search may end in a tie
        may_forget &= all(x.type is not TieType.TEXT for x in suspects)
    if not suspects or ties.is_harmless(rest := _signature(function, first.linear, suspects)):
        return None, may_forget
    found = judge(ladder := Ladder(reruns, first, suspects))
    if not persistent and (longer := ladder.searches()):  # the tie has cut one short
        _check_no_staircase(reruns, longer)
    if found is Finding.STUCK or (
        found in (Finding.CONFIRMED, Finding.VALID) and ladder.keeps_its_ties()
    ):
        ties.remember_as_harmless(rest)
        return None, may_forget
    if found in (Finding.CONFIRMED, Finding.CORNERED) or type(found) is Mend:
        return found if type(found) is Mend else None, False
    again = reruns.at(0.0)
    if found is Finding.ERRATIC or not first.is_repeated_by(again):
        if not _stands_again(reruns, again):
            _refuse_unrepeatable(function, suspects)
    elif found is Finding.UNSETTLED:
        cause = "The input lies on the edge of a branch, and the derivatives nearby have no limit."
        fix = f"Move off that point, or give this step a rule with custom_vjp.\n{AS_RUN}"
        raise refused(TieError(describe(cause, fix, suspects[0].line)))
    return None, False


def _check_no_staircase(reruns: Reruns, suspects: Sequence[Ties]) -> None:
    if is_a_staircase(reruns, suspects):
        reruns.constants = []
        reruns.at(0.0)
        if not reruns.constants or is_a_staircase(reruns, suspects):
            _refuse_staircase(suspects)
        reruns.constants = None


def _stands_again(reruns: Reruns, again: Run | None) -> bool:
    """Say whether a run from a later state can be repeated, has ties too, and needs no mending."""
    if again is None or not again.suspects or not again.is_repeated_by(reruns.at(0.0)):
        return False
    found = judge(Ladder(reruns, again, again.suspects), trusts_state=True)
    return found in (Finding.STUCK, Finding.CONFIRMED, Finding.VALID)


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
