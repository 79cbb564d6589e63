"""A user's scores by name, and which statements of a file belong to them alone."""

import ast
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from mini_transformer.errors import InputError

Function = TypeVar("Function", bound=Callable[..., object])
BUILT_IN = ("loss", "int8", "int4", "sparsity", "perplexity", "bits_per_byte", "tokens_per_second")


class Scorer(NamedTuple):
    function: Callable[[Any], object]  # from a loaded run to a number
    higher_is_better: bool | None = None  # None: it was not said


SCORERS: dict[str, Scorer] = {}


def register_score(name: str, higher_is_better: bool | None = None) -> Callable[[Function], Function]:
    """Decorates a function from a loaded run to a number, for `study.scores`, `study.metric` and `evaluate`."""
    if not isinstance(name, str):
        raise InputError('register_score needs a name: write @register_score("accuracy").')
    if name in BUILT_IN:
        raise InputError(f"'{name}' is a built-in score. Register yours under another name.")

    def register(function: Function) -> Function:
        SCORERS[name] = Scorer(function, higher_is_better)
        return function

    return register


def split_source(source: bytes) -> tuple[str, dict[str, str]]:
    """A file without its scores, and each score's own part by its function's name. Comments and layout are dropped.

    A score's part is its function, with the imports, functions and constants that nothing else in the file uses.
    """
    body = [part for statement in ast.parse(source).body for part in _one_import_each(statement)]
    scores = [statement for statement in body if _is_score(statement)]
    own = {score.name: _with_what_they_use([score], body) for score in scores if isinstance(score, ast.FunctionDef)}
    for_scores = {statement for statements in own.values() for statement in statements}
    others = [statement for statement in body if statement not in for_scores and not _is_named_import(statement)]
    parts = {name: ast.unparse(ast.Module(statements, [])) for name, statements in own.items()}
    return ast.unparse(ast.Module(_with_what_they_use(others, body), [])), parts


def _one_import_each(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.Import):
        return [ast.Import([alias]) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
    return [statement]


def _is_named_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom) and statement.names[0].name != "*"


def _is_score(statement: ast.stmt) -> bool:
    decorators = getattr(statement, "decorator_list", [])
    return any(ast.unparse(decorator).partition("(")[0].endswith("register_score") for decorator in decorators)


def _defines(statement: ast.stmt) -> list[str]:
    """Nothing, for a statement that may do more than define a name, such as a class that is being registered."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.FunctionDef | ast.ClassDef) and "register_ffn" not in ast.unparse(statement):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        return list(_names(statement.targets, ast.Store))
    return []


def _names(nodes: Iterable[ast.AST], context: type) -> set[str]:
    found = (inner for node in nodes for inner in ast.walk(node))
    return {inner.id for inner in found if isinstance(inner, ast.Name) and isinstance(inner.ctx, context)}


def _with_what_they_use(statements: list[ast.stmt], body: list[ast.stmt]) -> list[ast.stmt]:
    while True:
        used = _names(statements, ast.Load)
        grown = [statement for statement in body if statement in statements or used & set(_defines(statement))]
        if len(grown) == len(statements):
            return grown
        statements = grown
