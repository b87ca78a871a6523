// Follows the links to every page of the console. Checks each page's layout at two widths, takes screenshots in both
// colour schemes, and prints the page's name.

import assert from "node:assert/strict";
import { browse, screenshots, url } from "./browser.js";

const markup = process.argv[4];
const httpCredentials = { username: "admin", password: "admin-password" };
const WIDTHS = { wide: 1280, narrow: 375 };

async function inspect(page, name) {
  assert.equal(await page.locator("main img, main script").count(), 0);
  for (const [size, width] of Object.entries(WIDTHS)) {
    await page.setViewportSize({ width, height: 720 });
    const spare = await page.evaluate(() => innerWidth - document.documentElement.scrollWidth);
    assert.ok(spare >= 0, `${name} is ${-spare} pixels too wide when ${size}`);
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

async function tour(page) {
  const follow = (name) => page.getByRole("link", { name, exact: true }).first().click();
  const shows = async (name, words) => {
    await page.locator("main").filter({ hasText: words }).waitFor();
    await page.waitForLoadState();
    await inspect(page, name);
    console.log(name);
  };
  await page.goto(url);
  await shows("overview", "2 of 3");
  await follow("Topics");
  await shows("topics", "longlong");
  await follow("orders");
  await shows("topic", "6 partitions");
  await follow("orders-0");
  await shows("partition", "Each replica's log");
  await follow("Browse records");
  await shows("records", `k: ${markup}`);
  await page.getByLabel("From", { exact: true }).fill("497");
  await page.getByLabel("Shown as").selectOption("json");
  await page.getByRole("button", { name: "Show" }).click();
  await shows("records-json", '"paid": true');
  await page.getByLabel("Shown as").selectOption("hex");
  await page.getByRole("button", { name: "Show" }).click();
  await shows("records-hex", "7b 22 6f");
  await follow("Groups");
  await shows("groups", markup);
  await follow(markup);
  await shows("group", "Committed");
  await follow("Reassignments");
  await shows("reassignments", "No partition is moving.");
  await follow("Timeline");
  await shows("timeline", "because broker 1");
}

await browse(async (open) => {
  const unauthenticated = await open({ httpCredentials: { ...httpCredentials, password: "wrong" } });
  assert.equal((await unauthenticated.goto(url)).status(), 401);
  await tour(await open({ httpCredentials }));
});
