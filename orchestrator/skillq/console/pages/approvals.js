// The approvals page: jobs that wait for a decision.

import { ApprovalList } from "../components/approval.js";
import { renderEmptyState, renderHeading, renderPager } from "../components/common.js";
import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatCount } from "../lib/format.js";
import { buildCurrentLink, getRoute } from "../lib/router.js";

const PAGE_SIZE = 20;

export function createApprovalsPage() {
  let currentList = null;
  return {
    title: "Approvals",
    getPollIntervalMs: () => 2000,
    async load(isCurrent) {
      const start = getRoute().query.cursor;
      if (!currentList || currentList.start !== start) currentList = { start, approvals: new ApprovalList() };
      const { approvals } = currentList;
      const { jobs, cursor } = await getJson("approvals", { cursor: start, limit: PAGE_SIZE });
      await approvals.update(jobs, isCurrent);
      return { approvals, cursor };
    },
    render({ approvals, cursor }) {
      const hint = [
        "A skill with ",
        h("code", "confirm: true"),
        " or a workflow's ",
        h("code", "approve"),
        " step asks here.",
      ];
      return [
        renderHeading("Approvals", "Jobs that wait for a person, longest first"),
        approvals.render(),
        !approvals.openCount &&
          !cursor &&
          h(".card", renderEmptyState("approvals", "Nothing waits for approval", hint)),
        renderPager(
          approvals.openCount > 0 && formatCount(approvals.openCount, "request"),
          ["First", getRoute().query.cursor && buildCurrentLink({ cursor: null })],
          ["Next", cursor && buildCurrentLink({ cursor })],
        ),
      ];
    },
  };
}
