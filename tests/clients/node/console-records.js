// Checks the record browser and the search, on the topics that tests/clients/browser.rs has prepared.

import assert from "node:assert/strict";
import { browse, inspect, shows, url } from "./browser.js";

const offsetsOn = (page) => page.locator("article strong").allInnerTexts();

async function checkEarlierOnACompactedTopic(page) {
  await page.goto(`${url}/records?topic=compacted&index=0`);
  const seen = await offsetsOn(page);
  for (const earlier = page.getByRole("link", { name: "Earlier" }); await earlier.count(); ) {
    await page.goto(url + (await earlier.getAttribute("href")));
    const offsets = await offsetsOn(page);
    assert.ok(offsets.length > 0 && !offsets.some((offset) => seen.includes(offset)), `${offsets} after ${seen}`);
    seen.push(...offsets);
  }
  assert.ok(seen.includes("0"));
}

async function checkWhatARecordShows(page) {
  await page.goto(`${url}/records?topic=odd&index=0`);
  await page.locator("article.aborted").filter({ hasText: "given-up" }).waitFor();
  await shows(page, `long: ${"h".repeat(1000)}`);
  await shows(page, /€ … clipped/);
  await shows(page, "2026-01-31 09:30:00.000 UTC");
  await inspect(page, "records-odd");
}

async function checkStartingPoints(page) {
  const from = page.getByLabel("From", { exact: true });
  for (const [position, expected] of [
    ["0", "Offset 0 has been deleted"],
    ["2026-01-31 18:30[Asia/Tokyo]", "from 2026-01-31 09:30:00.000 UTC"],
    ["1769851800000", "from 2026-01-31 09:30:00.000 UTC"],
    ["teatime", '"teatime"'],
  ]) {
    await page.goto(`${url}/records?topic=odd&index=0`);
    await from.fill(position);
    await from.press("Enter");
    await shows(page, expected);
    assert.equal(await from.inputValue(), position);
  }
}

async function checkSearch(page) {
  const search = async (label, text) => {
    await page.goto(`${url}/search?topic=orders`);
    await page.getByLabel(label).fill(text);
    await page.getByRole("button", { name: "Search" }).click();
  };
  await search("Exact key", "key-2999");
  await shows(page, /The search has ended\.\s*1 record matches\./);
  await shows(page, "value-2999");
  await inspect(page, "search");

  const laterSteps = /at_partition/;
  await page.route(laterSteps, () => {});
  await search("Text in key or value", "value");
  await shows(page, "of 3,000 offsets searched.");
  await page.getByRole("button", { name: "Stop" }).click();
  await shows(page, "Stopped.");
  await page.unroute(laterSteps);
  await page.getByRole("link", { name: "Continue" }).click();
  await shows(page, "There may be more.");
  const found = await offsetsOn(page);
  assert.ok(found.length >= 200 && new Set(found).size === found.length, `${found}`);
}

await browse(async (open) => {
  const page = await open();
  for (const check of [checkEarlierOnACompactedTopic, checkWhatARecordShows, checkStartingPoints, checkSearch]) {
    await check(page);
    console.log(check.name);
  }
});
