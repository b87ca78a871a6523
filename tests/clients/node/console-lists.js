// Checks the lists of groups, topics, reassignments and events, on the cluster that tests/clients/browser.rs has
// prepared.

import assert from "node:assert/strict";
import { browse, inspect, shows, url } from "./browser.js";

async function checkGroups(page) {
  await page.goto(`${url}/group?id=stuck`);
  await shows(page, /Billing-0\s*stuck-client at 127\.0\.0\.1\s*no commit yet\s*1,000\s*900/);
  await inspect(page, "group-stuck");
  await page.goto(`${url}/group?id=late`);
  await shows(page, /90 deleted unread\s*10\s*1,000\s*900/);
  await page.goto(`${url}/group?id=ahead`);
  await shows(page, "4,000 past the end");

  await page.goto(`${url}/groups`);
  await page.getByLabel("Order").selectOption("lag");
  await page.getByRole("button", { name: "Find" }).click();
  await page.waitForURL(/sort=lag/);
  assert.deepEqual(await page.locator("tbody td:first-child").allInnerTexts(), ["late", "stuck", "ahead"]);
  await shows(page, "3 groups, lag 1,800");
}

async function checkTopicSearch(page) {
  for (const [name, expected] of [
    ["billing ", "Billing"],
    ["absent", "No topic matches."],
  ]) {
    await page.goto(`${url}/topics`);
    await page.getByLabel("Part of a name").fill(name);
    await page.getByRole("button", { name: "Find" }).click();
    await page.waitForURL(/name=/);
    await shows(page, expected);
  }
}

async function checkPager(page) {
  await page.goto(`${url}/topic?topic=wide`);
  await page.getByRole("link", { name: "Next" }).click();
  await shows(page, "51–60 of 60");
  await page.getByRole("link", { name: "Previous" }).click();
  await shows(page, "1–50 of 60");
}

async function checkReassignments(page) {
  await page.goto(`${url}/reassignments?skip=50`);
  await shows(page, /Billing-0.*of 900 offsets/);
  await inspect(page, "moving");
}

async function checkTimeline(page) {
  await page.goto(`${url}/timeline`);
  await shows(page, "began to reassign the replicas of the topic Billing");
  await shows(page, "cancelled a reassignment of the topic Billing");
  await page.getByRole("link", { name: "Older" }).click();
  await shows(page, "deleted the topic gone");
  await page.getByRole("link", { name: "Newer" }).click();
  await shows(page, "cancelled a reassignment");
}

await browse(async (open) => {
  const page = await open();
  for (const check of [checkGroups, checkTopicSearch, checkPager, checkReassignments, checkTimeline]) {
    await check(page);
    console.log(check.name);
  }
});
