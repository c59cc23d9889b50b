// Confirmation dialogs and toast notifications.
import { ApiError } from "../lib/api.js";
import { h, scheduleRender } from "../lib/dom.js";
import { refreshAll } from "../lib/poller.js";
import { renderError } from "./common.js";

const TOAST_MS = 6000;
let activeDialog = null;
let activeToast = null;

export function showToast(text, tone = "success") {
  const hideToast = () => {
    activeToast = null;
    scheduleRender();
  };
  clearTimeout(activeToast?.timer);
  activeToast = { text, tone, timer: setTimeout(hideToast, TOAST_MS) };
  scheduleRender();
}

export const renderToasts = () =>
  h(".toasts", { role: "status" }, activeToast && h("p", { class: activeToast.tone }, activeToast.text));

/** Awaits `action` and shows an ApiError as a toast. */
export async function runAction(action) {
  try {
    await action();
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    showToast(error.message, "error");
  }
}

/** Opens a dialog that calls `run` with the values of `fields`. If `run` throws an ApiError, the dialog shows it. */
export function openDialog({ title, text, fields, action, danger, run }) {
  activeDialog = { title, text, fields, action, danger, run, key: Math.random() };
}

export function closeDialog() {
  activeDialog = null;
}

export const renderLabelledField = (label, control) => h("label.field", h("span.label", label), control);
export const renderReasonField = () => renderLabelledField("Reason (optional)", h("input", { name: "reason" }));

export function renderDialog() {
  const dialog = activeDialog;
  if (!dialog) return null;
  const handleClose = () => activeDialog === dialog && closeDialog();
  const closeElement = (event) => event.target.closest("dialog").close();
  return h(
    "dialog",
    { key: dialog.key, "aria-label": dialog.title, afterMount: (node) => node.showModal(), onclose: handleClose },
    h(
      "form.stack",
      { onsubmit: (event) => submitDialog(dialog, event.target) },
      h("h2", dialog.title),
      dialog.text && h("p.muted", dialog.text),
      dialog.fields,
      dialog.error && renderError(dialog.error),
      h(
        ".actions",
        h("button", { type: "button", onclick: closeElement }, "Close"),
        h(
          "button",
          { class: dialog.danger ? "danger" : "primary", "data-effect": true, disabled: dialog.isBusy },
          dialog.action,
        ),
      ),
    ),
  );
}

async function submitDialog(dialog, form) {
  dialog.isBusy = true;
  try {
    await dialog.run(Object.fromEntries(new FormData(form)));
    form.closest("dialog").close();
    refreshAll();
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    dialog.error = error;
    if (activeDialog !== dialog) showToast(error.message, "error");
    refreshAll();
  } finally {
    dialog.isBusy = false;
  }
}
