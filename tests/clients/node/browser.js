// Launches Chromium from the PATH. Fails if a page throws an error, opens a dialog, violates its Content Security
// Policy, or loads anything from another site. Also holds the checks that apply to every page of the console.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { chromium } from "playwright-core";

export const [url, screenshots] = process.argv.slice(2);
const WIDTHS = { narrow: 390, wide: 1280 };

export async function browse(visit) {
  const executablePath = execSync("command -v chromium").toString().trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  const faults = [];
  const open = async (options) => {
    const page = await browser.newPage(options);
    page.setDefaultTimeout(100_000);
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("dialog", (dialog) => faults.push(`a dialog: ${dialog.message()}`) && dialog.dismiss());
    page.on("console", (line) => line.text().includes("Content Security Policy") && faults.push(line.text()));
    page.on("request", (request) => request.url().startsWith(`${url}/`) || faults.push(`it loads ${request.url()}`));
    return page;
  };
  try {
    await visit(open);
    assert.deepEqual(faults, []);
  } finally {
    await browser.close();
  }
}

export const shows = (page, words) => page.locator("main").filter({ hasText: words }).waitFor();

/** Checks a page's layout at two widths, and takes screenshots in both colour schemes. */
export async function inspect(page, name) {
  assert.equal(await page.locator('main img, main script:not([src="/search.js"])').count(), 0);
  for (const [size, width] of Object.entries(WIDTHS)) {
    await page.setViewportSize({ width, height: 720 });
    const spare = await page.evaluate(() => innerWidth - document.documentElement.scrollWidth);
    assert.ok(spare >= 0, `${name} is ${-spare} pixels too wide when ${size}`);
    const clipped = await page.evaluate(() =>
      [...document.querySelectorAll("td, progress")]
        .filter((part) => part.getBoundingClientRect().right > part.closest(".card").getBoundingClientRect().right)
        .map((part) => part.outerHTML),
    );
    assert.deepEqual(clipped, [], `parts of ${name} are out of sight when ${size}`);
    const indents = await page.evaluate(() =>
      [...document.querySelectorAll("main > .card")].map((card) => innerWidth - card.getBoundingClientRect().right),
    );
    assert.ok(new Set(indents).size <= 1, `the cards of ${name} are not flush when ${size}: ${indents}`);
    for (const colorScheme of ["light", "dark"]) {
      await page.emulateMedia({ colorScheme });
      const path = `${screenshots}/${name}-${colorScheme}-${size}.png`;
      await page.screenshot({ path, fullPage: true, animations: "disabled" });
    }
  }
}
