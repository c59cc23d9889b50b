// Small components that many pages use.
import { h } from "../lib/dom.js";
import { formatDateTime, formatRelativeTime, truncateText } from "../lib/format.js";
import { buildLink } from "../lib/router.js";
import { renderIcon } from "./icons.js";

export const renderBrand = () => h("span.brand", h("img", { src: "console/icon.svg", alt: "" }), "skillq");
export const renderBadge = (text, tone) => h("span.badge", { class: tone }, text);
export const renderStatus = (name) => h("span.badge", { class: name }, h("span.dot"), name);
export const renderTime = (timestamp) =>
  h("time", { datetime: timestamp, title: formatDateTime(timestamp) }, formatRelativeTime(timestamp));
export const renderMutedText = (...text) => h("p.muted", text);
export const renderJobLink = (id) => h("a.mono", { href: buildLink(["jobs", id]), title: id }, id.slice(0, 8));
export const renderSkillLink = (name) =>
  name.includes(":") ? name : h("a", { href: buildLink(["catalog", name]) }, name);

export function renderExternalLink(href, label, selector = "a") {
  return h(selector, { href, target: "_blank", rel: "noopener noreferrer" }, renderIcon("outside"), h("span", label));
}

export function renderIconButton(name, label, onclick, props) {
  return h("button.bare", { type: "button", "aria-label": label, title: label, onclick, ...props }, renderIcon(name));
}

export function renderSkillIcon(skill) {
  const [first] = new Intl.Segmenter().segment(skill.icon.slice(0, 32) || skill.name.toUpperCase());
  return h("span.avatar", { "aria-hidden": true }, first.segment);
}

export function renderHeading(title, subtitle, ...actions) {
  return h("header.heading", h(".titles", h("h1", title), subtitle && h(".about", subtitle)), h(".actions", actions));
}

export function renderBreadcrumbs(...steps) {
  return h(
    "nav.crumbs",
    { "aria-label": "Breadcrumb" },
    steps.map(([text, href]) => h("a", { href }, text)),
  );
}

/** `title` is a string, or [title, ...actions] to show actions on the right of the header. */
export function renderCard(title, ...content) {
  const [name, ...actions] = Array.isArray(title) ? title : [title];
  return h(
    "section.card",
    { "aria-label": name },
    h("header", h("h2", name), h(".actions", actions)),
    h(".body", content),
  );
}

export function renderEmptyState(iconName, title, ...hints) {
  return h(
    ".empty",
    renderIcon(iconName),
    h("h2", title),
    hints.map((line) => h(".advice", line)),
  );
}

export function renderCallout(tone, title, ...content) {
  const iconName = { error: "warning", waiting: "warning", success: "done" }[tone] ?? "info";
  return h(".callout", { class: tone }, renderIcon(iconName), h(".message", h("strong", title), content));
}

export const renderError = (error) =>
  h("div", { role: "alert" }, renderCallout("error", truncateText(error.message, 2000)));

export function renderCommand(text) {
  const copyCommand = () => navigator.clipboard.writeText(text).catch(() => {});
  return h(
    "span.command",
    h("code", text),
    navigator.clipboard && renderIconButton("copy", "Copy the command", copyCommand),
  );
}

/** Renders [name, value] `pairs` as a description list, omitting pairs with an empty value. */
export function renderProperties(pairs) {
  const nonEmptyPairs = pairs.filter(([, value]) => value && value.length !== 0);
  return h(
    "dl.properties",
    nonEmptyPairs.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))),
  );
}

/** Each of `rows` is [key, ...cells]. A name in `columns` that starts with `>` marks a right-aligned numeric column. */
export function renderTable(columns, rows) {
  const getAlignment = (index) => (columns[index].startsWith(">") ? "number" : null);
  return h(
    ".scroller",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          columns.map((name, index) => h("th", { scope: "col", class: getAlignment(index) }, name.replace(">", ""))),
        ),
      ),
      h(
        "tbody",
        rows.map(([key, ...cells]) =>
          h(
            "tr",
            { key },
            cells.map((cell, index) => h("td", { class: getAlignment(index) }, [cell])),
          ),
        ),
      ),
    ),
  );
}

/** Each of `options` is [value, label]. */
export function renderSelect(props, options) {
  return h(
    "select",
    props,
    options.map(([value, text]) => h("option", { key: value, value }, text)),
  );
}

/** Renders a tab bar. Each of `links` is [label, href, isActive]. */
export function renderLinkTabs(selector, label, links) {
  return h(
    selector,
    { "aria-label": label },
    links.map(([text, href, isActive]) => h("a", { href, "aria-current": isActive ? "true" : null }, text)),
  );
}

export function renderPager(summary, ...links) {
  return h(
    ".pager",
    h("span.muted", { role: "status" }, summary),
    h(
      ".actions",
      links.map(([text, href]) => href && h("a.button", { href }, text)),
    ),
  );
}
