"""Evaluates what a Triton kernel knows when it is compiled, so that dead branches do not count."""

import ast
from collections.abc import Mapping
from typing import Any

UNKNOWN: Any = object()

_EVALUATED = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Tuple, ast.expr_context),
    *(ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop),
    *(ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator),
)


class Pointer:
    """A tensor argument. All that is known of it is that it is not None."""

    def __eq__(self, other: object) -> bool:
        raise TypeError("an address is not known when compiling")

    def __bool__(self) -> bool:
        raise TypeError("an address is not known when compiling")

    __hash__ = object.__hash__


def unwrap(value: Any) -> Any:
    return value.value if type(value).__name__ == "constexpr" else value


def evaluate(node: ast.expr, known: Mapping[str, Any], as_truth: bool = False) -> Any:
    """UNKNOWN if the expression calls anything, or needs a name that is not known."""
    names = {}
    for part in ast.walk(node):
        if not isinstance(part, _EVALUATED):
            return UNKNOWN
        if isinstance(part, ast.Name):
            names[part.id] = unwrap(known.get(part.id, UNKNOWN))
            if names[part.id] is UNKNOWN:
                return UNKNOWN
    try:
        code = compile(ast.Expression(node), "<constant>", "eval")
        value = unwrap(eval(code, {"__builtins__": {}}, names))
        return bool(value) if as_truth else value
    except Exception:
        return UNKNOWN
