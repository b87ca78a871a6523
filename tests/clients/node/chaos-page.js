// Follows the three recipes on the page of the chaos controls, by clicking alone.

import assert from "node:assert/strict";
import { browse, screenshots, url } from "./browser.js";

const token = process.argv[4];

await browse(async (open) => {
  const page = await open({ viewport: { width: 1280, height: 900 } });
  const click = (name) => page.getByRole("button", { name, exact: true }).click();
  const clickFor = (node, name) => page.locator(`[data-node="${node}"]`).getByRole("button", { name }).click();
  const replica = (broker) => page.locator(`#logs > .logs [data-broker="${broker}"]`);
  const sees = (broker, words) => replica(broker).filter({ hasText: words }).waitFor();
  const tells = (words) => page.locator("#partition-timeline li").filter({ hasText: words }).first().waitFor();
  const logEnd = async (broker) => Number((await replica(broker).locator(".end strong").innerText()).replace(/\D/g, ""));
  const growsPast = async (broker, offset) => {
    while ((await logEnd(broker)) <= offset) await page.waitForTimeout(50);
  };
  const heal = async (follower) => {
    await click("Heal");
    await sees(follower, "in ISR");
    await page.locator("#outcome").filter({ hasText: /^$/ }).waitFor({ state: "attached" });
  };

  await page.goto(url);
  await page.locator("#lost").filter({ hasText: "floodmark chaos console" }).waitFor();
  assert.equal(await page.locator("[data-fault]").count(), 0);
  await page.goto(`${url}/#${token}`);
  await page.getByRole("switch").click();
  assert.equal(page.url(), `${url}/`);
  await sees(1, "leader");
  await growsPast(2, 10);

  await clickFor(1, "Kill");
  await sees(2, "leader");
  await heal(1);
  console.log("a failover");

  await growsPast(1, await logEnd(2));
  await clickFor(2, "Isolate");
  await replica(2).locator(".doomed").waitFor({ state: "visible" });
  await page.screenshot({ path: `${screenshots}/chaos.png`, animations: "disabled" });
  await heal(2);
  await tells("Broker 2 truncates");
  console.log("a truncation");

  await clickFor(2, "Kill");
  await sees(2, "down");
  await growsPast(1, (await logEnd(1)) + 10);
  await clickFor(1, "Kill");
  await clickFor(2, "Start");
  await page.locator("#partition-logs").filter({ hasText: "It has no leader" }).waitFor();
  await page.locator('[data-node="2"]').filter({ hasText: /2ready/ }).waitFor();
  await click("Unclean election");
  await tells("Broker 2 is elected uncleanly");
  await heal(1);
  console.log("an unclean election");

  await page.getByRole("button", { name: "Cut the link between 1 and 3" }).click();
  await page.getByRole("button", { name: "Mend the link between 1 and 3" }).press("Enter");
  await page.getByRole("button", { name: "Cut the link between 1 and 3" }).waitFor();
  await clickFor(3, "Pause");
  await clickFor(3, "Resume");
  await page.setViewportSize({ width: 375, height: 720 });
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
});
