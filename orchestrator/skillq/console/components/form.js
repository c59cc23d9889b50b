// A form generated from a JSON Schema. Empty fields are omitted, so that the skill's defaults apply. Input that
// cannot be sent exactly as typed is reported as a problem.
import { h } from "../lib/dom.js";
import { truncateText } from "../lib/format.js";
import { isObject, LossyJsonError, parseTyped } from "../lib/json.js";
import { renderSelect } from "./common.js";
import { flattenFields, formatTypeName, getFields } from "./schema.js";
import { formatValue } from "./value-viewer.js";

const MULTILINE_FIELD_NAMES = /^(code|text|body|content|prompt|stdin|query|message|markdown|html|sql)$/;
const RAW_JSON_FIELD = {
  name: "Input",
  path: "",
  schema: { default: {} },
  type: "object",
  types: ["object"],
  fields: [],
};
const SECRET_PLACEHOLDER = "***";

const getOptions = ({ schema, type }) => schema.enum ?? (type === "boolean" ? [true, false] : null);
const getMember = (object, name) => (isObject(object) && Object.hasOwn(object, name) ? object[name] : undefined);

export class Form {
  /** Validation problems as {path, message}, the format of the API. */
  problems = [];
  /** The typed text of each field. */
  #texts = new Map();
  /** The single-line fields into which several lines were pasted. */
  #expandedFields = new Set();

  constructor(schema) {
    this.fields = getFields(schema);
    this.isJson = !this.fields.length;
  }

  get hasInput() {
    return [...this.#texts.values()].some(Boolean);
  }

  get #visibleFields() {
    return this.isJson ? [RAW_JSON_FIELD] : this.fields;
  }

  /** Returns the input object. Sets `problems` for each field that cannot be parsed. */
  readInput() {
    this.problems = [];
    if (!this.isJson) return this.#readObject(this.fields) ?? {};
    const restoreSecret = (field, value) =>
      value === SECRET_PLACEHOLDER && this.#texts.get(field) ? this.#readValue(field) : value;
    return replaceSecrets(this.fields, this.#readValue(RAW_JSON_FIELD) ?? {}, restoreSecret);
  }

  #readObject(fields) {
    const entries = fields
      .map((field) => [field.name, this.#readValue(field)])
      .filter(([, value]) => value !== undefined);
    return entries.length ? Object.fromEntries(entries) : undefined;
  }

  #readValue(field) {
    if (field.fields.length) return this.#readObject(field.fields) ?? (field.isRequired ? {} : undefined);
    const text = this.#texts.get(field) ?? "";
    try {
      return parseField(field, text);
    } catch (error) {
      const expected = ["integer", "number"].includes(field.type) ? "a number" : "JSON";
      const isQuotable = error instanceof LossyJsonError && !field.schema.writeOnly;
      this.problems.push({ path: field.path, message: isQuotable ? error.message : `expected ${expected}.` });
    }
  }

  /** Toggles between the form and raw JSON. Sets `problems` instead if the other view cannot represent the input. */
  switchView() {
    const input = this.readInput();
    if (this.problems.length) return;
    const texts = new Map(this.#texts);
    if (this.isJson) this.#fillFields(this.fields, input, "", texts);
    else
      texts.set(
        RAW_JSON_FIELD,
        JSON.stringify(
          replaceSecrets(this.fields, input, () => SECRET_PLACEHOLDER),
          null,
          2,
        ),
      );
    if (this.problems.length) return;
    this.#texts = texts;
    this.isJson = !this.isJson;
  }

  #fillFields(fields, input, path, texts) {
    const addProblem = (message) => this.problems.push({ path: "", message: `${path || "The input"} ${message}` });
    if (!isObject(input)) return addProblem("is not an object.");
    for (const name of Object.keys(input))
      if (!fields.some((field) => field.name === name)) addProblem(`has "${name}", for which the form has no field.`);
    for (const field of fields) {
      const value = getMember(input, field.name);
      if (field.fields.length) {
        const isOmitted = !field.isRequired && isObject(value) && !Object.keys(value).length;
        if (isOmitted) addProblem(`has an empty "${field.name}", which the form would leave out.`);
        this.#fillFields(field.fields, value === undefined ? {} : value, field.path, texts);
        continue;
      }
      const text = formatField(field, value);
      if (text !== undefined) texts.set(field, text);
      else if (getOptions(field)) addProblem(`has a "${field.name}" that is none of its choices.`);
      else addProblem(`has a value for "${field.name}" that the form cannot hold.`);
    }
  }

  render() {
    const controls = flattenFields(this.#visibleFields).filter((field) => !field.fields.length);
    const containsPath = ({ path }, problemPath) =>
      !path || problemPath === path || problemPath.startsWith(`${path}.`) || problemPath.startsWith(`${path}[`);
    const findField = (problem) => controls.find((field) => containsPath(field, problem.path));
    const renderField = (field) =>
      field.fields.length
        ? h("fieldset.stack", { key: field.path }, h("legend", field.name), field.fields.map(renderField))
        : this.#renderField(
            field,
            `field-${controls.indexOf(field)}`,
            this.problems.filter((problem) => findField(problem) === field),
          );
    const hasSecret =
      this.isJson && flattenFields(this.fields).some((field) => field.schema.writeOnly && this.#texts.get(field));
    return [
      this.#visibleFields.map(renderField),
      hasSecret && h("small", `"${SECRET_PLACEHOLDER}" stands for the secret that you typed in the form.`),
      this.problems.filter((problem) => !findField(problem)).map((problem) => renderProblem(problem, null)),
    ];
  }

  #renderField(field, id, problems) {
    const { schema, path } = field;
    const value = this.#texts.get(field) ?? "";
    const props = {
      id,
      value,
      oninput: (event) => this.#texts.set(field, event.target.value),
      onpaste: (event) => this.#keepLineBreaks(field, event, event.clipboardData.getData("text")),
      onbeforeinput: (event) => this.#keepLineBreaks(field, event, event.data ?? ""),
      "aria-required": Boolean(field.isRequired),
      "aria-invalid": problems.length > 0,
      "aria-describedby": `${id}-about`,
    };
    if (/[\r\n]/.test(value)) this.#expandedFields.add(field);
    return h(
      ".field",
      { key: path },
      h(
        ".label",
        h("label", { for: id }, field.name),
        h("small", formatTypeName(field), field.isRequired && h("span.required", " · required")),
      ),
      renderControl(field, props, this.#expandedFields.has(field)),
      h(
        "div",
        { id: `${id}-about` },
        problems.map((problem) => renderProblem(problem, path)),
        schema.description && h("small", schema.description),
      ),
    );
  }

  /** An input element removes line breaks, so text that has them is stored here and shown in a textarea. */
  #keepLineBreaks(field, event, inserted) {
    const { target } = event;
    if (!target.matches("input") || !/[\r\n]/.test(inserted)) return;
    event.preventDefault();
    const { value, selectionStart, selectionEnd, id } = target;
    this.#texts.set(field, value.slice(0, selectionStart) + inserted + value.slice(selectionEnd));
    setTimeout(() => document.getElementById(id)?.focus());
  }
}

/** Returns undefined for empty `text`. Throws if `text` is not a value of `field`. */
function parseField(field, text) {
  const { type, types } = field;
  if (text === "") return undefined;
  if (getOptions(field)) return getOptions(field)[text];
  if (type === "string") return text;
  if (types.length && !types.includes("string")) return parseTyped(text);
  // The field takes a string too. It gets a number only if that keeps the spelling: 1.10 can be a version.
  const isContainer = /^\s*[[{]/.test(text);
  if (isContainer && !types.length) return parseTyped(text);
  try {
    const value = parseTyped(text);
    const isRespelled = /^\s*-?\d/.test(text) && text !== String(+text) && !/^-?[1-9]\d*$/.test(text);
    return isRespelled || !acceptsType(types, value) ? text : value;
  } catch (error) {
    if (isContainer && error instanceof LossyJsonError) throw error;
    return text;
  }
}

function acceptsType(types, value) {
  if (!types.length || value === null) return true;
  if (typeof value === "number" || JSON.isRawJSON?.(value))
    return types.includes("number") || types.includes("integer");
  return types.includes(Array.isArray(value) ? "array" : typeof value);
}

/** Returns the text that `parseField` turns into `value`, or undefined if there is none. */
function formatField(field, value) {
  if (value === undefined) return "";
  const json = JSON.stringify(value);
  const candidates = getOptions(field)?.map((_, index) => String(index)) ?? [
    field.type === "string" ? formatValue(value) : json,
  ];
  return candidates.find((text) => JSON.stringify(parseField(field, text)) === json);
}

/** Returns a copy of `input` in which `replace(field, value)` stands for the value of each writeOnly field. */
function replaceSecrets(fields, input, replace) {
  if (!isObject(input)) return input;
  return Object.fromEntries(
    Object.entries(input).map(([name, value]) => {
      const field = fields.find((candidate) => candidate.name === name);
      if (field?.fields.length) return [name, replaceSecrets(field.fields, value, replace)];
      return [name, field?.schema.writeOnly ? replace(field, value) : value];
    }),
  );
}

function renderProblem({ path, message }, fieldPath) {
  return h("p.bad", { role: "alert" }, path && path !== fieldPath && `${path}: `, message);
}

function renderControl(field, props, isExpanded) {
  const { schema, type, name } = field;
  const defaultText = schema.default == null || schema.writeOnly ? "" : truncateText(formatValue(schema.default), 200);
  const options = getOptions(field)?.map((option, index) => [String(index), formatValue(option)]);
  if (options) return renderSelect(props, [["", defaultText ? `Default (${defaultText})` : "Not given"], ...options]);
  Object.assign(props, { placeholder: defaultText, spellcheck: "false", autocomplete: "off" });
  if (isExpanded)
    return h("textarea.mono", { ...props, class: schema.writeOnly && "secret", rows: field.path ? 4 : 10 });
  if (schema.writeOnly) return h("input", { ...props, type: "password", autocomplete: "new-password" });
  if (type === "integer" || type === "number") return h("input", props);
  if (type === "string" && !MULTILINE_FIELD_NAMES.test(name))
    return h("input", { ...props, placeholder: defaultText || schema.format });
  const placeholder = defaultText || { array: "[…] as JSON", object: "{…} as JSON" }[type];
  return h("textarea.mono", { ...props, placeholder, rows: !field.path ? 10 : type === "string" ? 4 : 2 });
}
