// The subset of JSON Schema that forms and tables need. Validation happens only on the server.
import { h } from "../lib/dom.js";
import { isObject } from "../lib/json.js";
import { renderBadge, renderMutedText, renderTable } from "./common.js";
import { renderInlineValue, renderJson } from "./value-viewer.js";

const MAX_DEPTH = 3;
const MAX_FIELDS = 300;
const KEYWORD_TYPES = new Map([
  ...["$ref", "description", "format"].map((name) => [name, String]),
  ...["anyOf", "oneOf", "allOf", "enum", "required"].map((name) => [name, Array]),
]);

// A $ref can point to a value that was never validated as a schema.
const hasExpectedType = ([name, value]) => !KEYWORD_TYPES.has(name) || value?.constructor === KEYWORD_TYPES.get(name);

/** Returns `schema` with local references resolved and "X or null" unions reduced to X. */
function resolveSchema(schema, root, depth = 0) {
  if (!isObject(schema) || depth > 8) return {};
  const { $ref, anyOf, oneOf, allOf, ...keywords } = Object.fromEntries(Object.entries(schema).filter(hasExpectedType));
  const variants = (anyOf ?? oneOf ?? allOf ?? []).filter((variant) => variant?.type !== "null");
  const segments = $ref?.startsWith("#/") && $ref.split("/").slice(1);
  const base = segments
    ? segments.reduce((node, segment) => node?.[segment], root)
    : variants.length === 1
      ? variants[0]
      : null;
  const secretKeyword = variants.some((variant) => variant?.writeOnly) && { writeOnly: true };
  return { ...resolveSchema(base, root, depth + 1), ...secretKeyword, ...keywords };
}

/**
 * Returns the properties of `schema` as {name, path, schema, type, types, isRequired, fields}. `type` is null unless
 * the property has exactly one type.
 */
export function getFields(schema, root = schema, parent = "", depth = 1, budget = { remaining: MAX_FIELDS }) {
  const { properties, required = [], writeOnly } = resolveSchema(schema, root);
  const entries = Object.entries(isObject(properties) ? properties : {});
  if (entries.length > budget.remaining) return []; // Too many: the caller shows one JSON field.
  budget.remaining -= entries.length;
  return entries.map(([name, propertySchema]) => {
    const fieldSchema = { ...resolveSchema(propertySchema, root), ...(writeOnly && { writeOnly }) };
    const types = [fieldSchema.type ?? []].flat().filter((type) => typeof type === "string" && type !== "null");
    const path = parent ? `${parent}.${name}` : name;
    const fields = depth < MAX_DEPTH ? getFields(fieldSchema, root, path, depth + 1, budget) : [];
    const type = types.length === 1 ? types[0] : null;
    return { name, path, schema: fieldSchema, type, types, isRequired: required.includes(name), fields };
  });
}

export const flattenFields = (fields) => fields.flatMap((field) => [field, ...flattenFields(field.fields)]);

export function formatTypeName({ schema, type, types }) {
  if (type === "array" && typeof schema.items?.type === "string") return `${schema.items.type}[]`;
  return types.join(" or ") || (schema.enum ? "choice" : "any");
}

export function renderSchemaTable(schema) {
  if (!Object.keys(schema).length) return renderMutedText("It declares no schema, so any value will do.");
  const rows = flattenFields(getFields(schema)).map((field, index) => {
    const { description, enum: options, default: defaultValue, writeOnly } = field.schema;
    return [
      index,
      [
        h("code.strong", field.path),
        " ",
        field.isRequired && renderBadge("required", "running"),
        " ",
        writeOnly && renderBadge("secret"),
      ],
      h("small.mono", formatTypeName(field)),
      [
        description,
        options && h("p.muted", "One of ", renderInlineValue(options)),
        defaultValue != null && !writeOnly && h("p.muted", "Default ", renderInlineValue(defaultValue)),
      ],
    ];
  });
  return [
    rows.length > 0 && renderTable(["Field", "Type", "About"], rows),
    h("details", { open: !rows.length }, h("summary", "JSON Schema"), renderJson(schema, "schema")),
  ];
}
