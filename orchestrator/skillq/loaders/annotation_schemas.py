"""Derive JSON Schemas from type annotations, without running the source.

`run` receives plain JSON values, so a schema describes the JSON form of a type. An unknown type allows any value.
"""

import ast
from typing import Any

Schema = dict[str, Any]

_MAX_NODES = 2000
_MAX_DEPTH = 16
_SCALAR_SCHEMAS: dict[str, Schema] = {
    **{name: {"type": ["string"]} for name in ("str", "LiteralString", "Path", "PurePath", "PurePosixPath")},
    **{name: {"type": ["null"]} for name in ("None", "NoneType")},
    "int": {"type": ["integer"]},
    "float": {"type": ["number"]},
    "bool": {"type": ["boolean"]},
    "Decimal": {"type": ["number", "string"]},
    "UUID": {"type": ["string"], "format": "uuid"},
    "date": {"type": ["string"], "format": "date"},
    # The formats `date-time` and `time` would refuse a value without a UTC offset.
    "datetime": {"type": ["string"], "description": "An ISO 8601 date and time"},
    "time": {"type": ["string"], "description": "An ISO 8601 time"},
}
_ARRAY_TYPES = {"list", "List", "Sequence", "MutableSequence", "Iterable", "Collection", "deque", "Deque"}
_ARRAY_TYPES |= {"set", "Set", "frozenset", "FrozenSet", "AbstractSet", "MutableSet"}
_OBJECT_TYPES = {"dict", "Dict", "Mapping", "MutableMapping", "OrderedDict", "defaultdict", "DefaultDict"}
_QUALIFIERS = {"Annotated", "Required", "NotRequired", "ReadOnly", "Final"}
_ENUM_BASES = {"Enum", "StrEnum", "IntEnum"}
_CONSTANT_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_FIELD_KEYWORDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


class AnnotationReader:
    def __init__(self, module: ast.Module) -> None:
        self._definitions: dict[str, ast.expr | ast.ClassDef] = {}
        self._imported_names: dict[str, str] = {}
        self._expanding: list[str] = []
        self._remaining_nodes = _MAX_NODES
        for statement in module.body:
            match statement:
                case ast.ClassDef(name=name):
                    self._definitions[name] = statement
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._definitions[name] = value
                case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                    self._definitions[name] = value
                case ast.ImportFrom(names=aliases):
                    self._imported_names |= {alias.asname: alias.name for alias in aliases if alias.asname}
                case _ if type(statement).__name__ == "TypeAlias":  # `type X = …`, from Python 3.12.
                    self._definitions[vars(statement)["name"].id] = vars(statement)["value"]

    def build_parameter_schema(self, annotation: ast.expr | None, default: ast.expr | None) -> Schema:
        if annotation is None:
            if not isinstance(default, ast.Constant) or default.value is None:
                return {}
            # `top=5` implies a number, but not an integer.
            type_name = "number" if type(default.value) is int else _CONSTANT_TYPES.get(type(default.value))
            return {"type": [type_name]} if type_name else {}
        schema = self._build_schema(annotation, 0)
        if isinstance(default, ast.Constant) and default.value is None:
            return _build_union([schema, {"type": ["null"]}])
        return schema

    def _build_schema(self, node: ast.expr, depth: int) -> Schema:
        self._remaining_nodes -= 1
        if self._remaining_nodes < 0 or depth > _MAX_DEPTH:
            return {}
        match node:
            case ast.Constant(value=None):
                return {"type": ["null"]}
            case ast.Constant(value=str(source)):
                try:
                    return self._build_schema(ast.parse(source.strip(), mode="eval").body, depth + 1)
                except (SyntaxError, ValueError, RecursionError, MemoryError):
                    return {}
            case ast.BinOp(op=ast.BitOr(), left=left, right=right):
                return _build_union([self._build_schema(left, depth + 1), self._build_schema(right, depth + 1)])
            case ast.Name(id=name) if name in self._definitions:
                return self._expand_definition(name, depth + 1)
            case ast.Call(func=function, args=[_, base]) if self._get_name(function) == "NewType":
                return self._build_schema(base, depth + 1)
            case ast.Subscript(value=origin, slice=index):
                arguments = index.elts if isinstance(index, ast.Tuple) else [index]
                return self._build_generic(self._get_name(origin), arguments, depth + 1)
        return self._build_generic(self._get_name(node), [], depth + 1)

    def _get_name(self, node: ast.expr) -> str:
        """Return the unqualified name of a type, a generic type or a called function."""
        match node:
            case ast.Name(id=name):
                return self._imported_names.get(name, name)
            case ast.Attribute(attr=name):
                return name
            case ast.Subscript(value=inner) | ast.Call(func=inner):
                return self._get_name(inner)
        return ""

    def _build_generic(self, name: str, arguments: list[ast.expr], depth: int) -> Schema:
        if name == "Literal":
            return _build_enum(arguments)
        if name in _QUALIFIERS and arguments:
            return self._build_schema(arguments[0], depth) | self._read_metadata(arguments[1:])
        schemas = [self._build_schema(argument, depth) for argument in arguments]
        if name in ("Union", "Optional") and schemas:
            return _build_union([*schemas, {"type": ["null"]}] if name == "Optional" else schemas)
        if name in ("tuple", "Tuple") and schemas and getattr(arguments[-1], "value", None) is not Ellipsis:
            length = {"minItems": len(schemas), "maxItems": len(schemas)}
            return {"type": ["array"], "prefixItems": schemas, "items": _build_union(schemas), **length}
        if name in _ARRAY_TYPES or name in ("tuple", "Tuple"):
            return {"type": ["array"], "items": schemas[0] if schemas else {}}
        if name in _OBJECT_TYPES:
            value_schema = schemas[1] if len(schemas) == 2 else {}
            return {"type": ["object"], "additionalProperties": value_schema} if value_schema else {"type": ["object"]}
        return dict(_SCALAR_SCHEMAS.get(name, {}))

    def _read_metadata(self, metadata: list[ast.expr]) -> Schema:
        """Read a description, or pydantic's `Field(description=…, ge=…)`, from the arguments of `Annotated`."""
        schema: Schema = {}
        for node in metadata:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                schema["description"] = node.value
            for keyword in node.keywords if isinstance(node, ast.Call) and self._get_name(node) == "Field" else ():
                value = _read_constant(keyword.value)
                if keyword.arg == "description" and isinstance(value, str):
                    schema["description"] = value
                elif keyword.arg in _FIELD_KEYWORDS and type(value) in (int, float):
                    schema[_FIELD_KEYWORDS[keyword.arg]] = value
        return schema

    def _expand_definition(self, name: str, depth: int) -> Schema:
        if name in self._expanding:  # A recursive type is described down to its first repetition.
            return {}
        definition = self._definitions[name]
        self._expanding.append(name)
        if isinstance(definition, ast.ClassDef):
            schema = self._build_class(definition, depth)
        else:
            schema = self._build_schema(definition, depth)
        self._expanding.pop()
        return schema

    def _build_class(self, definition: ast.ClassDef, depth: int) -> Schema:
        bases = {self._get_name(base) for base in definition.bases}
        if bases & _ENUM_BASES:
            return _build_enum([member.value for member in definition.body if isinstance(member, ast.Assign)])
        inherited = [self._build_schema(base, depth) for base in definition.bases]
        is_dataclass = "dataclass" in map(self._get_name, definition.decorator_list)
        records = [schema for schema in inherited if "properties" in schema]
        if not (is_dataclass or records or bases & {"TypedDict", "BaseModel"}):
            return {}
        properties = {name: field for record in records for name, field in record["properties"].items()}
        required = [name for record in records for name in record["required"]]
        is_total = not any(
            keyword.arg == "total" and _read_constant(keyword.value) is False for keyword in definition.keywords
        )
        for member in definition.body:
            if not isinstance(member, ast.AnnAssign) or not isinstance(member.target, ast.Name):
                continue
            name, qualifier = member.target.id, self._get_name(member.annotation)
            if qualifier == "ClassVar":
                continue
            properties[name] = self.build_parameter_schema(member.annotation, member.value)
            required = [other for other in required if other != name]
            if qualifier == "Required" or (is_total and member.value is None and qualifier != "NotRequired"):
                required.append(name)
        schema = {"type": ["object"], "properties": properties, "required": required}
        # A model can accept aliases and extra fields, and an imported base class can add any.
        has_unknown_fields = len(records) + ("TypedDict" in bases) < len(bases)
        if has_unknown_fields or any("additionalProperties" in record for record in records):
            has_aliases = "alias" in ast.unparse(definition)
            return schema | {"additionalProperties": True, "required": [] if has_aliases else required}
        return schema


def _read_constant(node: ast.expr) -> Any:
    """Return the value of a literal that JSON can hold, or else Ellipsis."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return ...
    is_representable = type(value) in _CONSTANT_TYPES and not (isinstance(value, int | float) and abs(value) >= 2**63)
    return value if is_representable else ...


def _build_enum(nodes: list[ast.expr]) -> Schema:
    options = [_read_constant(node) for node in nodes]
    if not options or ... in options:
        return {}
    return {"type": sorted({_CONSTANT_TYPES[type(option)] for option in options}), "enum": options}


def _build_union(schemas: list[Schema]) -> Schema:
    """Merge the alternatives into one schema where their keywords cannot interfere. Otherwise use `anyOf`."""
    alternatives: list[Schema] = []
    for schema in schemas:
        if not schema.keys() & {"type", "anyOf"}:
            return schema
        alternatives += [inner for inner in schema.get("anyOf", [schema]) if inner not in alternatives]
    values = [schema for schema in alternatives if schema != {"type": ["null"]}]
    types = [name for schema in values for name in schema["type"]]
    has_enum = any("enum" in schema for schema in values)
    if len(values) > 1 and (has_enum or len(set(types)) < len(types)):
        return {"anyOf": alternatives}
    merged = {keyword: value for schema in alternatives for keyword, value in schema.items()}
    merged["type"] = sorted({name for schema in alternatives for name in schema["type"]})
    if has_enum and "null" in merged["type"] and None not in merged["enum"]:
        merged["enum"] = [*merged["enum"], None]
    return merged
