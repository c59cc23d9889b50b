"""An evaluator of the Common Expression Language (CEL) over JSON values.

The CEL packages for Python cannot bound their cost, reject `0.5 * 2`, or reorder the keys of a row. So the
language is evaluated here, and the tests compare it with one of them.
"""

from skillq.expressions.compiler import Expression
from skillq.expressions.errors import ExpressionError
from skillq.expressions.functions import CostBudget
from skillq.expressions.templates import Template

__all__ = ["CostBudget", "Expression", "ExpressionError", "Template"]
