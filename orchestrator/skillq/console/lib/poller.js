// Polling. Only the latest load is applied, polling pauses in a hidden tab, and loads are retried during an outage.
import { ApiError } from "./api.js";
import { scheduleRender } from "./dom.js";

const RETRY_INTERVAL_MS = 2000;
const activePollers = new Set();

export class Poller {
  data = null;
  error = null;
  #generation = 0;
  #timer = null;
  #isRefreshDeferred = false;

  /**
   * `load(isCurrent)` returns the data; `isCurrent()` is false once a later load has started.
   * `getPollIntervalMs(data)` returns the delay before the next load, or a falsy value to stop.
   */
  constructor(load, getPollIntervalMs = () => 0) {
    Object.assign(this, { load, getPollIntervalMs });
    activePollers.add(this);
    this.refresh();
  }

  async refresh() {
    clearTimeout(this.#timer);
    const generation = ++this.#generation;
    const isCurrent = () => generation === this.#generation;
    try {
      const data = await this.load(isCurrent);
      if (isCurrent()) Object.assign(this, { data, error: null });
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (isCurrent()) this.error = error;
    }
    if (!isCurrent()) return;
    const delay = this.error ? this.error.isUnavailable && RETRY_INTERVAL_MS : this.getPollIntervalMs(this.data);
    if (delay) this.#timer = setTimeout(() => this.#refreshIfVisible(), delay);
    scheduleRender();
  }

  #refreshIfVisible() {
    if (document.hidden) this.#isRefreshDeferred = true;
    else this.refresh();
  }

  resume() {
    if (this.#isRefreshDeferred) this.refresh();
    this.#isRefreshDeferred = false;
  }

  stop() {
    clearTimeout(this.#timer);
    this.#generation++;
    activePollers.delete(this);
  }
}

export const isServerUnavailable = () => [...activePollers].some((poller) => poller.error?.isUnavailable);
export const refreshAll = () => Promise.all([...activePollers].map((poller) => poller.refresh()));

document.addEventListener("visibilitychange", () => {
  if (document.hidden) return;
  for (const poller of activePollers) poller.resume();
});
