"""Has a recursion give up before it overflows the stack, of which twins take more than plain code.

Only functions that may call themselves check, by comparing the stack pointer with the header's
floor. Another thread may have used the header last, so each call looks its floor up once.
"""

from flattape.errors import TapeMemoryError
from flattape.native.llvm import faults
from flattape.native.llvm.markers import FIND_FLOOR, INDIRECT
from flattape.native.llvm.writer import TwinWriter
from flattape.native.runtime import stacks
from flattape.tape.storage import Field

_COLD, _UNKNOWN = "ft.check_stack", "-1"
_TOO_DEEP = faults.code(
    faults.Reason(
        TapeMemoryError,
        "The recursion is too deep for this thread's stack, of which recorded calls take more.",
        "Write it as a loop, or use a thread that is started after threading.stack_size(2**29).",
    )
)


def may_recurse(callees: dict[str, set[str]]) -> set[str]:
    """Return the functions on or between cycles of calls, and those that call function values."""
    left = set(callees)
    while True:
        called = set[str]().union(*(callees[name] for name in left))
        inner = {name for name in left & called if callees[name] & left}
        if inner == left:
            return left | {name for name in callees if INDIRECT in callees[name]}
        left = inner


def forget_floor(out: TwinWriter) -> None:
    """Emit the store that makes the next check look the floor up."""
    out.write_header(Field.STACK_FLOOR, _UNKNOWN)


def check(out: TwinWriter) -> None:
    """Emit the test that gives up if the stack has passed its floor."""
    position = out.value(f"ptrtoint ptr {out.value('call ptr @llvm.stacksave.p0()')} to i64")
    floor, is_low, done = out.read_header(Field.STACK_FLOOR), out.fresh(), out.fresh()
    out.leave_if(out.value(f"icmp ult i64 {position}, {floor}"), is_low)
    out.do(f"br label {done}")
    out.begin(is_low)
    out.do(f"call void @{_COLD}(ptr %H, i64 {position})")
    out.abort_on_fault()
    out.go_on(done)


def cold_function() -> str:
    """Return the IR that looks the floor up, and leaves a fault if the stack has passed it.

    Python is asked on a thread's first check, and before a fault, since a limit can be raised.
    """
    return f"""
@{stacks.KEY} = external global i8
declare ptr @{stacks.READ}(ptr)
declare void @{FIND_FLOOR}(ptr, i64)
define internal void @{_COLD}(ptr %H, i64 %position) cold noinline {{
entry:
  %field = getelementptr i64, ptr %H, i64 {Field.STACK_FLOOR:d}
  %kept = call ptr @{stacks.READ}(ptr @{stacks.KEY})
  %known = ptrtoint ptr %kept to i64
  store i64 %known, ptr %field
  %below = sub i64 %known, 1
  %fits = icmp ult i64 %below, %position
  br i1 %fits, label %done, label %ask
ask:
  store i64 {_UNKNOWN}, ptr %field
  call void @{FIND_FLOOR}(ptr %field, i64 %position)
  %floor = load i64, ptr %field
  %passed = icmp ult i64 %position, %floor
  br i1 %passed, label %fail, label %done
fail:
  %interrupted = icmp eq i64 %floor, {_UNKNOWN}
  %reason = select i1 %interrupted, i64 {faults.FAILED}, i64 {_TOO_DEEP}
  %fault = getelementptr i64, ptr %H, i64 {Field.FAULT:d}
  store i64 %reason, ptr %fault
  br label %done
done:
  ret void
}}"""
