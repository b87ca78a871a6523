// Runs a search: follows the page's "Continue" link step by step, and collects the matches.

/** A search pauses after this many more matches, so that a broad one does not fill the browser's memory. */
const MATCHES_PER_RUN = 200;

/** @param {string} selector */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

const matches = find("#matches");
const found = find("#found");
const stopButton = find("#stop");
const continueLink = /** @type {HTMLAnchorElement | null} */ (document.querySelector("#continue"));

const countMatches = () => matches.querySelectorAll("article").length;

/** @param {string} remark */
function showCount(remark) {
  const count = countMatches();
  found.textContent = `${count} ${count === 1 ? "record matches" : "records match"}. ${remark}`;
}

/**
 * Adds one step's results to the page.
 * @param {HTMLAnchorElement} link Leads to the step, and afterwards to the next one. It is removed after the last.
 * @param {AbortSignal} signal
 */
async function takeStep(link, signal) {
  const response = await fetch(location.origin + link.pathname + link.search, { signal });
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  const progress = fresh.querySelector("#progress");
  if (!progress) throw new Error((fresh.querySelector(".empty") ?? fresh.body).textContent);
  find("#progress").replaceWith(progress);
  matches.append(...(fresh.querySelector("#matches")?.children ?? []));
  const next = fresh.querySelector("#continue")?.getAttribute("href");
  if (next) link.href = next;
  else link.remove();
}

/** @param {HTMLAnchorElement} link */
async function run(link) {
  const stopper = new AbortController();
  const limit = countMatches() + MATCHES_PER_RUN;
  stopButton.onclick = () => stopper.abort();
  stopButton.hidden = false;
  link.hidden = true;
  try {
    while (link.isConnected && countMatches() < limit) {
      showCount("");
      await takeStep(link, stopper.signal);
    }
    showCount(link.isConnected ? "There may be more." : "");
  } catch (error) {
    showCount(stopper.signal.aborted ? "Stopped." : `The search has failed: ${/** @type {Error} */ (error).message}`);
  }
  stopButton.hidden = true;
  link.hidden = false;
}

showCount("");
if (continueLink) {
  continueLink.onclick = (event) => {
    event.preventDefault();
    run(continueLink);
  };
  run(continueLink);
}
