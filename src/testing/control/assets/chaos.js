// Keeps the page of the chaos controls live, and sends the fault of whatever is clicked.

import { patch } from "./patch.js";

const TOKEN_KEY = "floodmark-chaos-token";

/** @param {string} selector */
const element = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const partitionInput = /** @type {HTMLInputElement} */ (element("#partition"));

/** @param {number} ms */
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Moves the token from the link into storage. That belongs to this port alone, whereas a cookie would also be sent to
 * every other server on this machine.
 */
function storeToken() {
  if (location.hash.length > 1) {
    localStorage.setItem(TOKEN_KEY, location.hash.slice(1));
    history.replaceState(null, "", "/");
  }
}

/**
 * Sends a request with the token, and returns the body. It throws the reason if the request fails.
 * @param {string} method
 * @param {string} path
 * @param {string} [body]
 */
async function request(method, path, body) {
  const banner = element("#lost");
  const headers = { Authorization: `Bearer ${localStorage.getItem(TOKEN_KEY)}` };
  const response = await fetch(path, { method, headers, body }).catch(() => null);
  banner.hidden = response !== null && response.status !== 401;
  banner.textContent = response ? "Open the link that `floodmark chaos console` prints." : "The cluster has stopped.";
  if (!response || !banner.hidden) throw new Error("");
  if (!response.ok) throw new Error((await response.json()).error);
  return response.text();
}

/** @param {unknown} error */
const reasonOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Fetches one part of the page again and again.
 * @param {string} selector
 * @param {() => string} path
 * @param {number} intervalMs
 */
async function keepRefreshing(selector, path, intervalMs) {
  const part = element(selector);
  for (;;) {
    const fresh = /** @type {HTMLElement} */ (part.cloneNode());
    try {
      // The server has escaped everything in this that is not its own markup.
      fresh.innerHTML = await request("GET", path());
    } catch (error) {
      fresh.append(Object.assign(document.createElement("p"), { className: "empty", textContent: reasonOf(error) }));
    }
    // The links in these parts lead to pages that only a node has.
    for (const link of fresh.querySelectorAll("a[href^='/']")) link.replaceWith(...link.childNodes);
    if (element("#lost").hidden) patch(part, fresh);
    do await sleep(intervalMs);
    while (document.hidden);
  }
}

/**
 * Sends a request that changes the cluster, and shows the error if it fails.
 * @param {string} method
 * @param {string} path
 * @param {string} [body]
 */
async function act(method, path, body) {
  const outcome = element("#outcome");
  outcome.className = "";
  outcome.textContent = "working…";
  try {
    await request(method, path, body);
    outcome.textContent = "";
  } catch (error) {
    outcome.className = "bad";
    outcome.textContent = reasonOf(error);
  }
}

/** @param {EventTarget | null} target */
function activate(target) {
  const control = target instanceof Element ? target.closest("[data-fault], button") : null;
  const fault = control?.getAttribute("data-fault");
  if (fault) {
    act("POST", "/faults", fault);
  } else if (control?.id === "demo-load") {
    act(control.getAttribute("aria-checked") === "true" ? "DELETE" : "PUT", "/demo-load");
  } else if (control?.id === "elect-unclean") {
    act("POST", "/faults", JSON.stringify({ fault: "elect-unclean", partition: partitionInput.value.trim() }));
  }
}

storeToken();
addEventListener("hashchange", storeToken);
addEventListener("click", (event) => activate(event.target));
// A browser turns these keys into a click on a real button, but not on a link in the picture.
addEventListener("keydown", (event) => {
  if (event.target instanceof SVGElement && ["Enter", " "].includes(event.key)) {
    event.preventDefault();
    activate(event.target);
  }
});

const partitionQuery = () => new URLSearchParams({ partition: partitionInput.value });
keepRefreshing("#cluster", () => "/view/cluster", 250);
keepRefreshing("#partition-logs", () => `/view/logs?${partitionQuery()}`, 250);
keepRefreshing("#partition-timeline", () => `/view/timeline?${partitionQuery()}`, 500);
