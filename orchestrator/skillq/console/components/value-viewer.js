// Viewers for JSON values and text. Long content is truncated, with a button that saves all of it.
import { saveFile } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatNumber, truncateText } from "../lib/format.js";

const MAX_DISPLAYED_CHARACTERS = 20_000;
const TOKENS = /("(?:[^"\\]|\\.)*":?|-?\d[\d.eE+-]*|true|false|null)/;

export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const renderInlineValue = (value) => h("code", truncateText(JSON.stringify(value) ?? "", 300));

export function renderText(content, name = "text.txt", renderContent = (visibleText) => visibleText) {
  const hiddenCount = content.length - MAX_DISPLAYED_CHARACTERS;
  return h(
    ".value",
    h("pre", { tabindex: 0 }, renderContent(content.slice(0, MAX_DISPLAYED_CHARACTERS))),
    hiddenCount > 0 &&
      h(
        "p.muted",
        `${formatNumber(hiddenCount)} more characters. `,
        h("button.small", { type: "button", onclick: () => saveFile(content, name) }, "Save all"),
      ),
  );
}

export const renderJson = (value, name = "value") =>
  renderText(JSON.stringify(value ?? null, null, 2), `${name}.json`, highlightJson);

/** Splitting on a capture group puts the matched tokens at the odd indexes. */
function highlightJson(source) {
  const getTokenClass = (token) => (token.endsWith(":") ? "name" : token.startsWith('"') ? "string" : "literal");
  return source
    .split(TOKENS)
    .map((token, index) => (index % 2 ? h("span", { class: getTokenClass(token) }, token) : token));
}

/**
 * Renders `value` as JSON, followed by up to five of its multiline strings as plain text, since they are often code.
 */
export function renderFields(value, name) {
  const multilineFields = Object.entries(value instanceof Object ? value : {}).filter(
    ([, member]) => typeof member === "string" && member.trim().includes("\n"),
  );
  return [
    renderJson(value, name),
    multilineFields.slice(0, 5).map(([key, member]) => renderSection(truncateText(key, 100), renderText(member))),
  ];
}

export const renderSection = (title, content) => h(".titled", { key: title }, h("h3", title), content);
