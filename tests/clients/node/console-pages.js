// Follows the links to every page of the console. Checks each page's layout at two widths, takes screenshots in both
// colour schemes, and prints the page's name.

import assert from "node:assert/strict";
import { browse, inspect, shows, url } from "./browser.js";

const markup = process.argv[4];
const httpCredentials = { username: "admin", password: "admin-password" };

async function tour(page) {
  const follow = (name) => page.getByRole("link", { name, exact: true }).first().click();
  const check = async (name, words) => {
    await shows(page, words);
    await page.waitForLoadState();
    await inspect(page, name);
    console.log(name);
  };
  await page.goto(url);
  await check("overview", "2 of 3");
  await follow("Topics");
  await check("topics", "longlong");
  await follow("orders");
  await check("topic", "6 partitions");
  await follow("orders-0");
  await check("partition", "Each replica's log");
  await follow("Browse records");
  await check("records", `k: ${markup}`);
  await page.getByLabel("From", { exact: true }).fill("497");
  await page.getByLabel("Shown as").selectOption("json");
  await page.getByRole("button", { name: "Show" }).click();
  await check("records-json", '"paid": true');
  await page.getByLabel("Shown as").selectOption("hex");
  await page.getByRole("button", { name: "Show" }).click();
  await check("records-hex", "7b 22 6f");
  await follow("Groups");
  await check("groups", markup);
  await follow(markup);
  await check("group", "Committed");
  await follow("Clients");
  await check("clients", "User:admin");
  await follow("Reassignments");
  await check("reassignments", "No partition is moving.");
  await follow("Timeline");
  await check("timeline", "because broker 1");
}

await browse(async (open) => {
  const unauthenticated = await open({ httpCredentials: { ...httpCredentials, password: "wrong" } });
  assert.equal((await unauthenticated.goto(url)).status(), 401);
  await tour(await open({ httpCredentials }));
});
