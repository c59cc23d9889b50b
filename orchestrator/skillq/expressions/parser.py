"""Parse a CEL expression into a syntax tree, with Lark."""

import re
from functools import cache
from typing import Any, NamedTuple

from skillq.expressions.errors import ExpressionError

MAX_CHARACTERS = 4000

_GRAMMAR = r"""
?expr: either | either "?" either ":" expr -> build_conditional
?either: both | either OR both -> build_infix
?both: relation | both AND relation -> build_infix
?relation: sum | relation (COMPARE | IN) sum -> build_infix
?sum: product | sum (PLUS | MINUS) product -> build_infix
?product: unary | product TIMES unary -> build_infix
?unary: member | (NOT | MINUS) unary -> build_prefix
?member: atom
    | member "." (NAME | QUOTED_NAME) -> build_field
    | member "." NAME "(" _items? ")" -> build_method
    | member "[" expr "]" -> build_index
?atom: NAME -> build_name
    | STEP -> build_step
    | NAME "(" _items? ")" -> build_call
    | "(" expr ")"
    | "[" _items? "]" -> build_list
    | "{" (expr ":" expr ("," expr ":" expr)* ","?)? "}" -> build_map
    | NUMBER -> build_number
    | (STRING | RAW_STRING) -> build_string
_items: expr ("," expr)* ","?

OR: "||"
AND: "&&"
COMPARE: /[<>]=?|[=!]=/
IN: /in\b/
PLUS: "+"
MINUS: "-"
TIMES: /[*%]|\/(?!\/)/
NOT: "!"
NAME: /[A-Za-z_][A-Za-z0-9_]*/
QUOTED_NAME: /`[A-Za-z0-9_.\/ -]+`/
STEP.2: /steps\.[A-Za-z0-9_-]+/
NUMBER: /0[xX][0-9a-fA-F]+[uU]?|[0-9]*\.[0-9]+([eE][+-]?[0-9]+)?|[0-9]+([eE][+-]?[0-9]+|[uU])?/
RAW_STRING.2: /[rR]("{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"[^"\n]*"|'[^'\n]*')/
STRING.2: /"{3}(\\.|[^\\])*?"{3}|'{3}(\\.|[^\\])*?'{3}|"(\\.|[^\\"\n])*"|'(\\.|[^\\'\n])*'/
%ignore /\s+|\/\/[^\n]*/
"""
_CONSTANTS = {"true": True, "false": False, "null": None}
_ESCAPES = dict(zip("abfnrtv\\'\"`?", "\a\b\f\n\r\t\v\\'\"`?", strict=True))
# The CEL form of operators from other languages.
_REPLACEMENTS = {"and": "&&", "or": "||", "=": "==", "&": "&&", "|": "||", "if": "a ? b : c", "not": "!(a in b)"}


class SyntaxNode(NamedTuple):
    kind: str
    """literal, name, index, call, list or map. A field is an index, and an operator or a method is a call."""
    value: Any = None
    """The value of a literal, or the name of a variable, function or operator."""
    children: tuple["SyntaxNode", ...] = ()
    """The operands. The receiver of a method is the first, and a map has keys and values alternately."""


def parse_expression(source: str) -> SyntaxNode:
    """Return the syntax tree of `source`. Raises ExpressionError."""
    import lark  # Slow to import, and only workflows need it.

    if len(source) > MAX_CHARACTERS:
        raise ExpressionError(f"it is longer than {MAX_CHARACTERS:,} characters")
    try:
        tree: SyntaxNode = _get_parser().parse(source)
    except lark.UnexpectedInput as error:
        if getattr(getattr(error, "token", None), "type", None) == "$END":
            raise ExpressionError("it ends too early") from None
        token = re.findall(r"\w+|.", source[error.pos_in_stream :])[0]
        hint = f". Write {_REPLACEMENTS[token]}" if token in _REPLACEMENTS else ""
        raise ExpressionError(f'"{token}" is unexpected at character {(error.pos_in_stream or 0) + 1}{hint}') from None
    return tree


@cache
def _get_parser() -> Any:
    import lark

    return lark.Lark(_GRAMMAR, start="expr", parser="lalr", transformer=_TreeBuilder())


class _TreeBuilder:
    """Builds a node from the children of each rule. Lark finds a method by the `->` alias of its rule."""

    def build_conditional(self, children: Any) -> SyntaxNode:
        return SyntaxNode("call", "?:", tuple(children))

    def build_infix(self, children: Any) -> SyntaxNode:
        node = SyntaxNode("call", str(children[1]), (children[0], children[2]))
        return _preserve_unsigned(node) if node.value in ("+", "-") else node

    def build_prefix(self, children: Any) -> SyntaxNode:
        return _preserve_unsigned(SyntaxNode("call", "negate" if children[0] == "-" else "!", (children[1],)))

    def build_field(self, children: Any) -> SyntaxNode:
        return self.build_index([children[0], SyntaxNode("literal", children[1].strip("`"))])

    def build_index(self, children: Any) -> SyntaxNode:
        return SyntaxNode("index", None, tuple(children))

    def build_method(self, children: Any) -> SyntaxNode:
        if children[0] == SyntaxNode("name", "strings") and children[1] == "quote":
            return SyntaxNode("call", "strings.quote", tuple(children[2:]))
        return SyntaxNode("call", str(children[1]), (children[0], *children[2:]))

    def build_call(self, children: Any) -> SyntaxNode:
        return SyntaxNode("call", str(children[0]), tuple(children[1:]))

    def build_name(self, children: Any) -> SyntaxNode:
        return (
            SyntaxNode("literal", _CONSTANTS[children[0]])
            if children[0] in _CONSTANTS
            else SyntaxNode("name", str(children[0]))
        )

    def build_step(self, children: Any) -> SyntaxNode:
        """A step's id may have hyphens."""
        return self.build_field([SyntaxNode("name", "steps"), children[0].removeprefix("steps.")])

    def build_list(self, children: Any) -> SyntaxNode:
        return SyntaxNode("list", None, tuple(children))

    def build_map(self, children: Any) -> SyntaxNode:
        return SyntaxNode("map", None, tuple(children))

    def build_number(self, children: Any) -> SyntaxNode:
        text = children[0].lower().removesuffix("u")
        if "x" in text:
            node = SyntaxNode("literal", int(text, 16))
        else:
            node = SyntaxNode("literal", int(text) if text.isdigit() else float(text))
        return SyntaxNode("call", "uint", (node,)) if children[0][-1] in "uU" else node

    def build_string(self, children: Any) -> SyntaxNode:
        text = children[0].lstrip("rR")
        quote_length = 3 if text[:3] == text[0] * 3 else 1
        if children[0].type == "RAW_STRING":
            return SyntaxNode("literal", text[quote_length:-quote_length])
        escape = r"\\([xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[0-3][0-7]{2}|.)"
        return SyntaxNode("literal", re.sub(escape, _decode_escape, text[quote_length:-quote_length]))


def _preserve_unsigned(node: SyntaxNode) -> SyntaxNode:
    """Arithmetic on operands that are written as unsigned must not give a negative number."""
    is_unsigned = all(child.kind == "call" and child.value == "uint" for child in node.children)
    return SyntaxNode("call", "uint", (node,)) if is_unsigned else node


def _decode_escape(match: re.Match[str]) -> str:
    """Return the character of the escape sequence whose text after the backslash is `match[1]`."""
    if len(code := match[1]) > 1:
        code_point = int(code, 8) if code[0].isdigit() else int(code[1:], 16)
        if 0xD800 <= code_point <= 0xDFFF:
            raise ExpressionError(f"\\{code} is a surrogate. Write the character as \\U and eight digits")
        return chr(code_point)
    if code not in _ESCAPES:
        raise ExpressionError(f"\\{code} is not an escape. For a pattern, write r'…'")
    return _ESCAPES[code]
