import ast
import sys
from typing import Any

from conversion import convert_value

from skillq import SkillError, current_job
from skillq.runtime.encoding import encode
from skillq.runtime.script_runner import create_main_module

INLINE_BYTES = 100_000
PREVIEW_BYTES = 2000


def run(code: str) -> dict[str, Any]:
    tree = ast.parse(code, "<code>")
    last_statement = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    # A real __main__, so that pickle and multiprocessing find what the code defines.
    main = create_main_module()
    sys.path[0] = ""
    del sys.modules["conversion"]  # An input file may have this name.
    value = None
    try:
        exec(compile(tree, "<code>", "exec"), vars(main))
        if isinstance(last_statement, ast.Expr):
            value = eval(compile(ast.Expression(last_statement.value), "<code>", "eval"), vars(main))
    except SystemExit as exit_request:
        if exit_request.code:
            raise SkillError("SKILL_ERROR", f"The code called exit({exit_request.code!r}).") from None
    if value is None:
        value = vars(main).get("result")
    try:
        result = convert_value(value, list(vars(main).values()))
    except RecursionError:  # The value contains itself.
        result = repr(value)
    if len(result_json := encode(result)) <= INLINE_BYTES:
        return {"result": result}
    with open(f"{current_job().workdir}/result.json", "wb") as file:
        file.write(result_json)
    return {"result": None, "file": "result.json", "preview": result_json[:PREVIEW_BYTES].decode(errors="ignore")}
