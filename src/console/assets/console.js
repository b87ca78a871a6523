// Keeps a page live: fetches it again and again, and patches in what has changed, so that bars move and focus stays.

const PATIENCE_MS = 12_000;
const ELSEWHERE_INTERVAL_MS = 5_000;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const lost = /** @type {HTMLElement} */ (document.querySelector("#lost"));
/** @type {string[]} The other nodes' consoles. */
let elsewhere = [];

/** @param {number} ms */
const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));

/** @param {string} path */
const get = (path) => fetch(location.origin + path, { signal: AbortSignal.timeout(PATIENCE_MS) });

const here = () => location.pathname + location.search;

/**
 * Makes `old` the same as `fresh`, and leaves alone any form, which somebody may be typing in.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) {
    old.replaceWith(fresh);
  } else if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (old.nodeName !== "FORM") {
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
    for (const [at, child] of freshes.entries()) {
      if (at < olds.length) patch(olds[at], child);
      else old.append(child);
    }
    for (const child of olds.slice(freshes.length)) child.remove();
  }
}

/** @param {string} why */
function reportLoss(why) {
  const notice = /** @type {Element} */ (lost.cloneNode());
  notice.removeAttribute("hidden");
  notice.append(`${why} This is how things last stood.`, elsewhere.length > 0 ? " Go on at " : "");
  elsewhere.forEach((url, at) => {
    const link = Object.assign(document.createElement("a"), { href: url + here(), textContent: new URL(url).host });
    notice.append(at > 0 ? " or " : "", link);
  });
  patch(lost, notice);
}

/** @returns {Promise<boolean>} Whether it is worth asking again. */
async function refresh() {
  try {
    const response = await get(here());
    const text = await response.text();
    const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
    if (response.headers.get("Content-Type")?.startsWith("text/html") && fresh) {
      patch(main, fresh);
      lost.setAttribute("hidden", "");
    } else {
      reportLoss(text.trim());
    }
    // Each attempt would ask for a password anew.
    return response.status !== 401;
  } catch {
    reportLoss("This node does not answer.");
    return true;
  }
}

async function followPage() {
  while (main.dataset.refresh) {
    await pause(Number(main.dataset.refresh));
    const isSelecting = getSelection()?.isCollapsed === false;
    if (!document.hidden && !isSelecting && !(await refresh())) delete main.dataset.refresh;
  }
}

async function followOtherNodes() {
  while (main.dataset.refresh) {
    const response = document.hidden ? null : await get("/elsewhere").catch(() => null);
    const lines = response?.ok ? await response.text().catch(() => null) : null;
    elsewhere = lines?.split("\n").filter((line) => /^https?:\/\//.test(line)) ?? elsewhere;
    await pause(ELSEWHERE_INTERVAL_MS);
  }
}

followPage();
followOtherNodes();
