// The sign-in page, shown while the session has no token.

import { renderBrand, renderCommand, renderError, renderMutedText } from "../components/common.js";
import { renderLabelledField } from "../components/dialog.js";
import { h } from "../lib/dom.js";
import { session, signIn } from "../lib/session.js";

export function renderSignIn() {
  const handleSubmit = ({ target }) => signIn(target.elements.token.value.trim());
  const props = { name: "token", type: "password", placeholder: "skq_…", autocomplete: "off", required: true };
  return h(
    "main.sign-in",
    h(
      "form.card.stack",
      { onsubmit: handleSubmit },
      renderBrand(),
      h("h1", "Sign in to the console"),
      session.notice && renderError({ message: session.notice }),
      renderLabelledField(
        "Token",
        h("input.mono", { ...props, pattern: ".*\\S.*", afterMount: (input) => input.focus() }),
      ),
      h("button.primary", "Sign in"),
      renderMutedText(
        "The token stays in this tab. ",
        h("code", "skillq up"),
        " prints a link that signs you in, or make one:",
      ),
      renderCommand("skillq tokens create ops --admin"),
    ),
  );
}
