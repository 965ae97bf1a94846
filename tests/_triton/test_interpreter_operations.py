"""Every operation of the language, on bf16 and on each fp8 type, is right or is refused."""

import inspect

import pytest
import triton.language as tl
from triton.compiler.errors import CompilationError

import cachetune
from tests._triton.narrow import KINDS
from tests._triton.narrow_cases import CASES, OF_ANY_RELEASE

NEEDS_NO_CASE = {
    "is given no float": "arange debug_barrier num_programs program_id static_range",
    "takes constants only": "static_assert static_print",
    "is a hint that returns its operand": "max_constancy max_contiguous multiple_of",
    "does nothing in the interpreter": "device_assert async_task",
    "is tested by what it prints": "device_print __str__",
    "Python never calls it": "__req__ __rne__ __rlt__ __rle__ __rgt__ __rge__",
    "is no operation": "__init__ __hash__",
}


def test_every_operation_has_a_case():
    functions = {name: getattr(tl, name, None) for name in tl.__all__}
    functions |= {name: value for name, value in vars(tl.math).items() if tl.core.is_builtin(value)}
    functions |= {name: value for name, value in vars(tl.tensor).items() if name[0] != "_" or name[1] == "_"}
    operations = {name for name, value in functions.items() if callable(value) and not inspect.isclass(value)}
    assert {"fma", "sort", "__add__", "logical_and"} <= operations
    excused = set(" ".join(NEEDS_NO_CASE.values()).split())
    assert operations - excused - {case.operation for case in OF_ANY_RELEASE} == set()


def faults(name, compiled):
    """What is amiss with this type. Where the kernel can be compiled, a GPU's front end sees it first."""
    found = []
    for case in (case for case in CASES if name in case.kinds):
        try:
            result = case.run(KINDS[name])
        except Exception as error:
            if compiled and isinstance(error, CompilationError):
                fine = case.expected is None or name != "bf16"
            elif compiled and case.operation == "inline_asm_elementwise":
                fine = "inline" in str(error)
            else:
                fine = case.expected is None and case.is_named_in(str(error), name)
            if not fine:
                found.append(f"{name}: {case.code}: {str(error)[-400:]}")
        else:
            if case.expected is None or not case.is_right(result, KINDS[name]):
                found.append(f"{name}: {case.code}: gave {result[:4].tolist()}...")
    return found


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", ["bf16", "fp8e4nv"])
def test_kernels_that_can_be_compiled(name):
    with cachetune.configure(backend="interpreter"):
        found = faults(name, compiled=True)
    assert not found, "\n".join(found)


def test_every_type_under_tritons_own_switch(script):
    text = """
        from tests._triton import test_interpreter_floats as floats, test_interpreter_operations as operations
        for name in operations.KINDS:
            for fault in operations.faults(name, compiled=False):
                print(fault)
        for name in floats.NOT_ON_NVIDIA:
            floats.test_every_code_widens_exactly(name)
            floats.test_conversions_round_to_nearest_even_and_fp8_saturates(name)
            floats.test_conversions_toward_zero(name)
        floats.test_triton_is_left_as_it_was()
    """
    found = script(text, TRITON_INTERPRET="1").stdout
    assert not found, found
