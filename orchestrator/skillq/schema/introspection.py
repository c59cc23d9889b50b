"""A merged view of what a JSON Schema says about each position in a value, across its `$ref`s and alternatives.

The validator only says whether a value is valid. A `SchemaNode` says which fields exist at a position, what their
defaults are, and which types a string there could be converted to.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from skillq.schema.compiler import REFERENCE_KEYWORDS, compile_pattern, list_dependent_schemas, resolve_reference

Subschema = tuple[dict[str, Any], bool]
"""A schema, and whether it is certain to apply. One of several alternatives, or a `then`, is not."""

_EXTRA_FIELD_KEYWORDS = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Stands for the schema `true`. There is one instance, because nodes are cached by the `id` of their schemas.
_EMPTY_SCHEMA: dict[str, Any] = {}


def get_type_name(value: Any) -> str:
    """Return the JSON Schema type of the JSON value `value`."""
    return _TYPE_NAMES.get(type(value), "null")


def list_type_names(types: set[str]) -> list[str]:
    """Return `types` for display: sorted, and without `integer` where `number` includes it."""
    return sorted(types - {"integer"} if "number" in types else types)


class SchemaIndex:
    """The nodes of one schema. They are created on demand and cached, because a schema may be recursive."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema
        self._nodes: dict[frozenset[tuple[int, bool | None]], SchemaNode] = {}
        self.root = self.get_node([(schema, True)])

    def get_node(self, schemas: list[tuple[Any, bool]], conditions: Sequence[Any] = ()) -> "SchemaNode":
        """Return the node of a position to which `schemas` apply, each given with whether it is certain to.

        `conditions` are schemas that the value is only tested against, as under `if`, `not` or `contains`.
        """
        subschemas = [
            (schema if isinstance(schema, dict) else _EMPTY_SCHEMA, is_certain)
            for schema, is_certain in schemas
            if schema is not False
        ]
        conditions = [schema for schema in conditions if isinstance(schema, dict)]
        cache_key = frozenset(
            [
                *((id(schema), is_certain) for schema, is_certain in subschemas),
                *((id(schema), None) for schema in conditions),
            ]
        )
        if cache_key not in self._nodes:
            self._nodes[cache_key] = SchemaNode(self, subschemas, conditions)
        return self._nodes[cache_key]

    def expand_schema(self, schema: Any, is_certain: bool) -> Iterator[Subschema]:
        """Yield `schema` and every schema that it applies to the same value, through references and combinators."""
        if not isinstance(schema, dict):
            return
        yield schema, is_certain
        for conjunct in self.list_conjuncts(schema):
            yield from self.expand_schema(conjunct, is_certain)
        for alternatives in self.list_alternatives(schema):
            # The only alternative other than null, as in `Optional[X]`, counts as certain.
            non_null = [alternative for alternative in alternatives if self.get_types(alternative) != {"null"}]
            for alternative in alternatives:
                yield from self.expand_schema(alternative, is_certain and len(non_null) == 1)
        for branch in (schema.get("then"), schema.get("else"), *list_dependent_schemas(schema)):
            yield from self.expand_schema(branch, False)

    def get_types(self, schema: Any) -> set[str] | None:
        """Return the types that `schema` allows, or None for any type. `number` includes `integer`."""
        if not isinstance(schema, dict):
            return None if schema else set()
        constraints = [self.get_types(conjunct) for conjunct in self.list_conjuncts(schema)]
        if "type" in schema:
            declared = {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
            constraints.append(declared | {"integer"} if "number" in declared else declared)
        elif "const" in schema or "enum" in schema:
            constraints.append({get_type_name(option) for option in _list_options(schema)})
        for alternatives in self.list_alternatives(schema):
            constraints.append(_union_types([self.get_types(alternative) for alternative in alternatives]))
        return _intersect_types(constraints)

    def list_conjuncts(self, schema: dict[str, Any]) -> list[Any]:
        """Return the schemas that always apply together with `schema`: its references' targets and its `allOf`."""
        targets = [
            resolve_reference(self.schema, schema[keyword]) for keyword in REFERENCE_KEYWORDS if keyword in schema
        ]
        return [*targets, *schema.get("allOf", ())]

    def list_alternatives(self, schema: dict[str, Any]) -> list[list[Any]]:
        """Return the `anyOf` list and the `oneOf` list of `schema`, as far as it has them."""
        return [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]


class SchemaNode:
    """All that a schema says about one position in a value. Get one from `SchemaIndex.root` and its children."""

    def __init__(self, index: SchemaIndex, subschemas: list[Subschema], conditions: Sequence[dict[str, Any]]) -> None:
        self._index = index
        self._direct_subschemas = subschemas
        self._subschemas = [
            expanded for schema, is_certain in subschemas for expanded in index.expand_schema(schema, is_certain)
        ]
        # A condition declares fields and can mark them `writeOnly`, but gives no type, option or default.
        self._conditions: list[dict[str, Any]] = []
        pending = [*conditions, *(inner for schema, _ in self._subschemas for inner in _list_conditions(schema))]
        while pending:
            for schema, _ in index.expand_schema(pending.pop(), False):
                self._conditions.append(schema)
                pending += _list_conditions(schema)
        self._all_schemas = [*(schema for schema, _ in self._subschemas), *self._conditions]

    @cached_property
    def types(self) -> set[str] | None:
        """The allowed types, or None for any type."""
        direct = self._direct_subschemas
        if certain_types := [self._index.get_types(schema) for schema, is_certain in direct if is_certain]:
            return _intersect_types(certain_types)
        return _union_types([self._index.get_types(schema) for schema, _ in direct]) if direct else None

    @cached_property
    def alternatives(self) -> list[dict[str, Any]]:
        """The distinct subschemas that declare a type other than null here. A union has more than one."""
        schemas = [schema for schema, _ in self._subschemas if schema.keys() & {"type", "enum", "const"}]
        return list({id(schema): schema for schema in schemas if schema.get("type") != "null"}.values())

    @cached_property
    def is_integer(self) -> bool:
        """Whether a number here must be an integer."""
        return self.types is not None and "integer" in self.types and "number" not in self.types

    @cached_property
    def options(self) -> list[Any]:
        """The values of `enum` and `const`. Empty if an alternative allows any string."""
        for schema, is_certain in self._subschemas:
            if schema.get("type") == "string" and not is_certain and not _list_options(schema):
                return []
        return [option for schema, _ in self._subschemas for option in _list_options(schema)]

    @cached_property
    def fields(self) -> dict[str, "SchemaNode"]:
        """The node of each field that any of the schemas names, even only under a condition."""
        names = dict.fromkeys(name for schema in self._all_schemas for name in _list_field_names(schema))
        return {name: self._build_field(name) for name in names}

    @cached_property
    def required(self) -> set[str]:
        """The fields that are required unconditionally."""
        return {name for schema, is_certain in self._subschemas if is_certain for name in schema.get("required", ())}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The unconditional default of each field that has one. Of several, the outermost applies."""
        return {
            name: schema["default"]
            for name, field in self.fields.items()
            for schema, is_certain in reversed(field._subschemas)
            if is_certain and "default" in schema
        }

    @cached_property
    def is_closed(self) -> bool:
        """Whether undeclared fields are errors: the schema lists properties, and does not explicitly allow others."""
        schemas = [schema for schema, _ in self._subschemas]
        is_root = self is self._index.root
        if not any(schema.get("properties") or (is_root and "properties" in schema) for schema in schemas):
            return False
        allows_other_fields = (
            any(schema.get(keyword, False) is not False for schema in schemas for keyword in _EXTRA_FIELD_KEYWORDS)
            or any(_allows_names(schema.get("propertyNames")) for schema in schemas)
            or any("patternProperties" in schema for schema in self._conditions)
        )
        has_free_form_alternative = any(
            not is_certain and schema.get("type") == "object" and schema.keys() <= {"type", "title", "description"}
            for schema, is_certain in self._subschemas
        )
        return not (allows_other_fields or has_free_form_alternative or self._is_refined_free_form())

    @cached_property
    def additional_fields(self) -> "SchemaNode":
        """The node of `additionalProperties`. It is unconstrained if `patternProperties` could apply in its place."""
        if any("patternProperties" in schema for schema, _ in self._subschemas):
            return self._index.get_node([])
        keyword = "additionalProperties"
        return self._index.get_node(
            [(schema[keyword], is_certain) for schema, is_certain in self._subschemas if keyword in schema]
        )

    @cached_property
    def prefix_items(self) -> list["SchemaNode"]:
        """The nodes of the leading positions of a tuple."""
        length = max((len(_get_prefix_items(schema)) for schema in self._all_schemas), default=0)
        return [self._build_item(index) for index in range(length)]

    @cached_property
    def items(self) -> "SchemaNode":
        """The node of the items after `prefix_items`."""
        return self._build_item(None)

    @cached_property
    def is_unconstrained(self) -> bool:
        """Whether the schema has only annotations for this position, and nothing for those below it."""
        return all(schema.keys() <= {"title", "description", "default"} for schema in self._all_schemas)

    @cached_property
    def is_flat(self) -> bool:
        """Whether nothing in a value here has declared fields or must be an integer, so only the validator reads it."""
        if self.fields or self.is_closed or self.prefix_items:
            return False
        return all(
            child.is_unconstrained
            or (child.types is not None and not child.is_integer and not child.types & {"object", "array"})
            for child in (self.items, self.additional_fields)
        )

    @cached_property
    def write_only(self) -> bool:
        """Whether any schema of this position has `writeOnly`, even one alternative or a condition."""
        return any(schema.get("writeOnly") is True for schema in self._all_schemas)

    def get_field(self, name: str) -> "SchemaNode":
        """Return the node of the field `name`, whether it is declared, matches a pattern, or is an additional one."""
        return self.fields.get(name) or self._undeclared_field or self._build_field(name)

    def get_keyword(self, keyword: str) -> Any:
        """Return the value of `keyword`, such as `x-inherit`, in the first schema that is certain to apply, or None."""
        for schema, is_certain in self._subschemas:
            if is_certain and keyword in schema:
                return schema[keyword]
        return None

    @cached_property
    def _undeclared_field(self) -> "SchemaNode | None":
        """The node of every undeclared field, or None if that depends on the field's name."""
        return None if any("patternProperties" in schema for schema in self._all_schemas) else self._build_field(None)

    def _is_refined_free_form(self) -> bool:
        """Return whether this is declared as any object, and only a branch such as `then` lists some properties."""
        declared = [
            expanded
            for schema, is_certain in self._direct_subschemas
            if is_certain
            for expanded, _ in self._index.expand_schema(schema, True)
        ]
        return bool(declared) and not any("properties" in schema for schema in declared)

    def _build_field(self, name: str | None) -> "SchemaNode":
        """Return the node of the field `name`. None stands for any additional field."""
        schemas = [
            (inner, is_certain) for schema, is_certain in self._subschemas for inner in list_field_schemas(schema, name)
        ]
        conditions = [inner for schema in self._conditions for inner in list_field_schemas(schema, name)]
        if not schemas:
            conditions += [schema.get("unevaluatedProperties") for schema in self._all_schemas]
        return self._index.get_node(schemas, conditions)

    def _build_item(self, index: int | None) -> "SchemaNode":
        """Return the node of the item at `index`. None stands for any item after the listed positions."""
        schemas = [
            (inner, is_certain)
            for schema, is_certain in self._subschemas
            for inner in _list_item_schemas(schema, index)
        ]
        conditions = [inner for schema in self._conditions for inner in _list_item_schemas(schema, index)]
        conditions += [schema.get("contains") for schema in self._all_schemas]
        if not schemas:
            conditions += [schema.get("unevaluatedItems") for schema in self._all_schemas]
        return self._index.get_node(schemas, conditions)


def list_field_schemas(schema: dict[str, Any], name: str | None) -> list[Any]:
    """Return the schemas that `schema` itself applies to its field `name`. None stands for any additional field."""
    schemas = [schema["properties"][name]] if name in schema.get("properties", ()) else []
    patterns = schema.get("patternProperties", {})
    schemas += [patterns[pattern] for pattern in patterns if name is not None and compile_pattern(pattern)(name)]
    additional = schema.get("additionalProperties")
    return schemas or ([additional] if additional and isinstance(additional, dict) else [])


def _list_item_schemas(schema: dict[str, Any], index: int | None) -> list[Any]:
    """Return the schema that `schema` itself applies to an item. `index` None means one after all listed positions."""
    is_draft_7_tuple = isinstance(schema.get("items"), list)
    prefix = _get_prefix_items(schema)
    if index is not None and index < len(prefix):
        return [prefix[index]]
    keyword = "additionalItems" if is_draft_7_tuple else "items"
    return [schema[keyword]] if keyword in schema else []


def _get_prefix_items(schema: dict[str, Any]) -> list[Any]:
    prefix = schema.get("prefixItems") or schema.get("items")
    return prefix if isinstance(prefix, list) else []


def _list_conditions(schema: dict[str, Any]) -> list[Any]:
    return [schema[keyword] for keyword in ("if", "not") if keyword in schema]


def _list_field_names(schema: dict[str, Any]) -> list[str]:
    """Return every field name that `schema` mentions, in `properties`, `required` or a dependency."""
    names = [*schema.get("properties", ()), *schema.get("required", ())]
    for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
        if not isinstance(schema.get(keyword), dict):
            continue
        for name, dependency in schema[keyword].items():
            names.append(name)
            if isinstance(dependency, list):
                names += dependency
    return names


def _allows_names(property_names: Any) -> bool:
    """Return whether a `propertyNames` schema says which fields exist, and not only how long their names are."""
    keywords = {"enum", "const", "pattern", "anyOf", "oneOf", "$ref"}
    return isinstance(property_names, dict) and bool(property_names.keys() & keywords)


def _list_options(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _union_types(type_sets: list[set[str] | None]) -> set[str] | None:
    """None stands for every type."""
    return None if None in type_sets else {name for types in type_sets for name in types or ()}


def _intersect_types(type_sets: list[set[str] | None]) -> set[str] | None:
    """None stands for every type."""
    constraints = [types for types in type_sets if types is not None]
    return set.intersection(*constraints) if constraints else None
