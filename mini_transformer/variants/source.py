"""A digest of the source that some registered names need. Editing a score or another variant leaves it as it is."""

import ast
from collections.abc import Collection, Iterable

from mini_transformer.config.schema import digest
from mini_transformer.storage.code import Code


def source_digest(code: Code, names: Collection[str]) -> str:
    """Comments, layout and the name of the file that ffn.module gives do not count."""
    entries = [_needed(code.files[key], names) for key in code.entries]
    return digest(normalised(code) | {"": "\n".join(sorted(entries))})


def normalised(code: Code) -> dict[str, str]:
    """The files that the entries import, each whole."""
    return {key: ast.unparse(ast.parse(code.files[key])) for key in code.places if key not in code.entries}


def _needed(source: bytes, names: Collection[str]) -> str:
    """Without what it registers under other names, and the imports, functions and constants that only those use."""
    body = [part for statement in ast.parse(source).body for part in _one_import_each(statement)]
    others = [statement for statement in body if (keys := _registered(statement)) and keys.isdisjoint(names)]
    helpers = [statement for statement in _with_what_they_use(others, body) if not _may_register(statement)]
    kept = [statement for statement in body if statement not in (*others, *helpers) and not _is_named_import(statement)]
    return ast.unparse(ast.Module(_with_what_they_use(kept, body), []))


def _registered(statement: ast.stmt) -> set[str]:
    """The keys under which its decorators register it. Empty if a variant's name is not written out."""
    keys = set()
    calls = getattr(statement, "decorator_list", [])
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):  # register_norm("x")(nn.RMSNorm)
        calls = [statement.value.func]
    for call in calls:
        if isinstance(call, ast.Call) and (kind := ast.unparse(call.func).partition("register_")[2]):
            name = call.args[0].value if call.args and isinstance(call.args[0], ast.Constant) else None
            if name is None and kind != "score":
                return set()
            keys.add(str(name) if kind == "ffn" else f"{kind}:{name!s}")
    return keys


def _may_register(statement: ast.stmt) -> bool:
    return "register_" in ast.unparse(statement)


def _one_import_each(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.Import):
        return [ast.Import([alias]) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
    return [statement]


def _is_named_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom) and statement.names[0].name != "*"


def _defines(statement: ast.stmt) -> list[str]:
    """Nothing, for a statement that may do more than define a name."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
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
