"""The errors of parsing and evaluating an expression."""


class ExpressionError(ValueError):
    source = ""
    """The text of the expression. `Expression` sets it as the error propagates."""

    def __str__(self) -> str:
        message = self.args[0]
        period = "" if message.endswith("?") else "."
        return f"`{self.source:.200}`: {message}{period}"


class CostLimitError(ExpressionError):
    """The evaluation exceeded its `CostBudget`. Unlike other errors, `||` and `&&` never ignore this one."""
