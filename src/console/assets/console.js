// Keeps a page live: fetches it repeatedly and patches in what has changed.

import { patch } from "./patch.js";

const FETCH_TIMEOUT_MS = 12_000;
const OTHER_CONSOLES_INTERVAL_MS = 5_000;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
/** The banner that appears when the page can no longer be refreshed. */
const staleBanner = /** @type {HTMLElement} */ (document.querySelector("#lost"));
/** The banner that appears while a selection keeps the page from being updated. */
const pausedBanner = /** @type {HTMLElement} */ (document.querySelector("#paused"));
/** @type {string[]} The URLs of the other nodes' consoles, which the banner links to. */
let otherConsoles = [];

/** @param {number} ms */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** @param {string} path */
const get = (path) => fetch(location.origin + path, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });

const currentPath = () => location.pathname + location.search;

/**
 * Shows the banner, with links to the same page on the other nodes.
 * @param {string} reason Why the refresh failed, as a sentence.
 */
function showStaleBanner(reason) {
  const banner = /** @type {Element} */ (staleBanner.cloneNode());
  banner.removeAttribute("hidden");
  banner.append(`${reason} This page shows the last known state.`, otherConsoles.length > 0 ? " Continue at " : "");
  for (const [index, url] of otherConsoles.entries()) {
    const link = document.createElement("a");
    link.href = url + currentPath();
    link.textContent = new URL(url).host;
    banner.append(index > 0 ? " or " : "", link);
  }
  patch(staleBanner, banner);
}

/**
 * Fetches the page once and patches it in, or shows the banner if that fails.
 * @returns {Promise<boolean>} Whether to keep refreshing.
 */
async function refresh() {
  try {
    const response = await get(currentPath());
    const text = await response.text();
    const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
    if (response.headers.get("Content-Type")?.startsWith("text/html") && fresh) {
      // Patching the page could destroy the user's text selection.
      pausedBanner.hidden = getSelection()?.isCollapsed !== false;
      if (pausedBanner.hidden) patch(main, fresh);
      staleBanner.setAttribute("hidden", "");
    } else {
      showStaleBanner(text.trim());
    }
    // Stop after a 401, since every further attempt would make the browser prompt for a password.
    return response.status !== 401;
  } catch {
    showStaleBanner("This node does not answer.");
    return true;
  }
}

/** Refreshes the page for as long as it has a `data-refresh` attribute, which is the interval in milliseconds. */
async function keepRefreshing() {
  while (main.dataset.refresh) {
    await sleep(Number(main.dataset.refresh));
    if (document.hidden) continue;
    const shouldContinue = await refresh();
    if (!shouldContinue) delete main.dataset.refresh;
  }
}

/** Keeps `otherConsoles` up to date. If a request fails it keeps the last list, which is when the banner needs it. */
async function trackOtherConsoles() {
  while (main.dataset.refresh) {
    const response = document.hidden ? null : await get("/elsewhere").catch(() => null);
    const text = response?.ok ? await response.text().catch(() => null) : null;
    otherConsoles = text?.split("\n").filter((line) => /^https?:\/\//.test(line)) ?? otherConsoles;
    await sleep(OTHER_CONSOLES_INTERVAL_MS);
  }
}

keepRefreshing();
trackOtherConsoles();
