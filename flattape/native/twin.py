"""From an `@njit` function and argument types to the machine code of its recording twin."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba.core import registry, types
from numba.core.codegen import JITCodeLibrary
from numba.core.runtime import rtsys
from numba.core.target_extension import target_override

from flattape.native import hazards, ir, marks, opaque, rewrite, special, target

_ENVIRONMENT = re.compile(r'^@"?(_ZN08NumbaEnv[^ "]*)"? = common global ptr null.*$', re.M)
_NUMBA_FUNCTION = re.compile(r'^define (?:linkonce_odr )?(?=[^@\n]*@"?(?:_ZN|__excinfo))', re.M)
MASK_BITS = 62  # further arguments share the last bit of `Twin.written`


class Twin(NamedTuple):
    address: int  # takes a header for each level, outermost first, then Numba's usual arguments
    return_type: Any
    written: int  # a bit for each argument in which handles may be left
    keep_alive: Any  # what the machine code needs


class _TwinLibrary(JITCodeLibrary):
    """One round of passes, where Numba would take three: a twin is large, and half optimised."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        opaque.run_passes(self._final_module, self._codegen._tm, unroll=False)


def compile_twin(function: Any, argument_types: Any, index_bytes: tuple[int, ...]) -> Twin:
    """`index_bytes` has the index width of each level, innermost first."""
    compiled, text = _unoptimised(function, argument_types)
    codegen = registry.cpu_target.target_context.codegen()
    entry = compiled.fndesc.mangled_name
    text = _NUMBA_FUNCTION.sub("define internal ", opaque.hide(text))
    text = re.sub(rf'define internal (?=i32 @"?{re.escape(entry)}"?\()', "define ", text)
    written = None
    for width in index_bytes:
        module = ir.parse(opaque.optimised(text, codegen._tm, unroll=written is None))
        if written is None:
            written = _written_arguments(module.functions[entry], argument_types)
        text, entry = rewrite.rewrite(module, entry, width), entry + rewrite.TWIN
    name = f"{entry}.{'.'.join(map(str, index_bytes))}"
    text = opaque.reveal(text.replace(ir.symbol(entry), ir.symbol(name)))
    special.provide(text)
    library = _TwinLibrary(codegen, name)
    library.add_llvm_module(llvm.parse_assembly(text))
    address = library.get_pointer_to_function(name)
    return Twin(address, compiled.signature.return_type, written or 0, (library, compiled))


def forwarder(callee: Any, count: int) -> Any:
    """`lambda a0, a1, ...: callee(a0, a1, ...)`. With `*args`, Numba would type them as a tuple."""
    names = ", ".join(f"a{i}" for i in range(count))
    return eval(f"lambda {names}: callee({names})", {"callee": callee, "__name__": __name__})


def _unoptimised(function: Any, argument_types: Any) -> tuple[Any, str]:
    with target_override(target.TARGET):
        copy = target.private_copy(function)
        # Calling it from compiled code has Numba fill in defaults and apply explicit signatures.
        root = target.private_jit()(forwarder(copy, len(argument_types)))
        root.compile(tuple(map(_private_type, argument_types)))
    (compiled,) = root.overloads.values()
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    environments = dict(compiled.library.environments)
    while missing := [f.name for f in module.functions if _is_unlinked(f)]:  # mutual recursion
        library = target.libraries[missing[0]]
        module.link_in(library._get_module_for_linking(), preserve=True)
        environments |= library.environments
    module.link_in(llvm.parse_assembly(_runtime_text()))

    def define_environment(match: re.Match[str]) -> str:
        address = id(environments[match[1]]) if match[1] in environments else 0
        return f"{ir.symbol(match[1])} = internal constant ptr inttoptr (i64 {address} to ptr)"

    text = str(module).replace("define weak_odr ", "define linkonce_odr ")
    return compiled, _ENVIRONMENT.sub(define_environment, text)


def _is_unlinked(function: Any) -> bool:
    return function.is_declaration and function.name in hazards.compiled_names


@cache
def _runtime_text() -> str:
    """Numba's reference counting. It is weak, or linking would drop what is not yet used."""
    text = str(rtsys.library._get_module_for_linking())
    return text.replace("define linkonce_odr ", "define weak_odr ")


def _private_type(kind: Any) -> Any:
    """A function that is passed as an argument is swapped for its private copy too."""
    if isinstance(kind, types.Dispatcher):
        return types.Dispatcher(target.private_copy(kind.dispatcher))
    if isinstance(kind, types.BaseTuple) and len(kind):
        members = [_private_type(member) for member in kind]
        if members != list(kind):
            return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))
    return kind


def _written_arguments(entry: ir.Function, argument_types: Any) -> int:
    """LLVM has worked out which arrays are only read, which spares searching them for handles."""
    context, parameters, mask = registry.cpu_target.target_context, entry.parameters[2:], 0
    for position, argument in enumerate(argument_types):
        for kind in _members(argument):
            count = len(context.get_arg_packer([kind]).argument_types)
            own, parameters = parameters[:count], parameters[count:]
            if isinstance(kind, types.Array):
                data = own[context.data_model_manager[kind].get_field_position("data")]
                is_safe = bool({"readonly", "readnone"} & set(data.attributes))
            else:
                is_safe = isinstance(kind, types.Number)
            if marks.holds_doubles(kind) and not is_safe:
                mask |= 1 << min(position, MASK_BITS)
    return mask


def _members(kind: Any) -> Iterator[Any]:
    if isinstance(kind, types.BaseTuple):
        for member in kind:
            yield from _members(member)
    else:
        yield kind
