"""What a piece of code's instructions tell about it."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SET")


class Facts(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    # It has something like `type(x) is float` or `type(x) in (int, float)`.
    compares_number_types: bool


@functools.lru_cache(4096)
def facts_of(code: CodeType) -> Facts:
    steps = list(dis.get_instructions(code))
    names = tuple(dict.fromkeys(each.argval for each in steps if each.opname.endswith("_GLOBAL")))
    # What follows each `float` and `int`.
    users = {
        user.opname
        for each, user in zip(steps, steps[1:], strict=False)
        if each.opname == "LOAD_GLOBAL" and each.argval in ("float", "int")
    }
    compares = "IS_OP" in users or ("type" in names and not users.isdisjoint(_COMPARISONS))
    return Facts(names, tuple(each.argval for each in steps if each.opname == "IMPORT_NAME"), compares)
