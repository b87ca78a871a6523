// Launches Chromium from the PATH. Fails if a page throws an error, opens a dialog, violates its Content Security
// Policy, or loads anything from another site.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { chromium } from "playwright-core";

export const [url, screenshots] = process.argv.slice(2);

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
