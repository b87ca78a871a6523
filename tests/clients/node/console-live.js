// Watches one partition's page without reloading it. Prints a line after each state that it has seen, which tells
// tests/clients/browser.rs to take its next step.

import assert from "node:assert/strict";
import { browse, screenshots, url } from "./browser.js";

await browse(async (open) => {
  const page = await open({ viewport: { width: 1100, height: 640 } });
  await page.goto(`${url}/partition?topic=orders&index=0`);
  page.on("framenavigated", () => assert.fail("the page was loaded again"));
  const replica = (broker) => page.locator(`#logs > .logs [data-broker="${broker}"]`);
  const sees = (broker, words) => replica(broker).filter({ hasText: words }).waitFor();
  const tells = (words) => page.locator("#timeline li").filter({ hasText: words }).first().waitFor();
  const doomed = () => replica(1).locator(".doomed");

  await sees(1, /leader.*100/);
  await sees(2, /in ISR.*100/);
  console.log("level");
  await sees(1, /leader.*140/);
  await sees(2, /down.*100as last seen/);
  console.log("one is ahead");
  await sees(2, /leader.*170/);
  await tells("Broker 2 is elected uncleanly to lead orders-0");
  await doomed().waitFor({ state: "visible" });
  await page.screenshot({ path: `${screenshots}/diverged.png` });
  console.log("one has a tail to lose");
  await tells("Broker 1 truncates orders-0 from offset 140 to 100");
  await sees(1, /in ISR.*170/);
  await doomed().waitFor({ state: "hidden" });
  await page.screenshot({ path: `${screenshots}/caught-up.png` });
  console.log("it has caught up");
  await page.locator("#lost").filter({ hasText: "This node does not answer." }).waitFor();
  await page.screenshot({ path: `${screenshots}/lost.png` });
});
