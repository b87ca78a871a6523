// Watches the console of node 3 while the cluster dies, and checks that it claims no health that it cannot know. Each
// line that it prints tells tests/clients/browser.rs to take its next step.

import assert from "node:assert/strict";
import { browse, inspect, shows, url } from "./browser.js";

await browse(async (open) => {
  const visit = async (path) => {
    const page = await open();
    await page.goto(url + path);
    return page;
  };
  const overview = await visit("/");
  const partition = await visit("/partition?topic=orders&index=0");
  await shows(overview, /Brokers up\s*3 of 3/);
  await overview.locator("h1 .chip").getByText("healthy", { exact: true }).waitFor();
  // The one write is over, and is still in the average.
  await shows(overview, /30 s average\s*[1-9][\d.]* kB\/s/);
  console.log("all is well");

  await shows(partition, /refuses writes with acks=all.* It waits for broker 1\./);
  await shows(partition, /as last seen at \d\d:\d\d:\d\d UTC/);
  await shows(overview, /These rates are too low\..* broker 1\./);
  await inspect(partition, "under-min-isr");
  console.log("one node is down");

  await shows(overview, /Brokers up\s*1 of 3/);
  await shows(overview, "not healthy");
  await overview.locator("#problems").filter({ hasText: "No controller answers" }).waitFor();
  await shows(overview, "This node loses the controller");
  await inspect(overview, "no-quorum");
  const topics = await visit("/topics");
  await shows(topics, "orders");
  assert.equal(await topics.getByText("healthy", { exact: true }).count(), 0);
  await overview.locator("h1").selectText();
  await overview.locator("#paused").waitFor();
  console.log("two nodes are down");

  await overview.locator("#lost").filter({ hasText: "This node does not answer." }).waitFor();
  console.log("all nodes are down");

  await shows(partition, "This node is not ready");
  for (const page of [partition, topics]) {
    await page.reload();
    assert.doesNotMatch(await page.locator("main").innerText(), /There (is|are) no|does not exist|healthy/);
  }
  console.log("one node is back alone");

  await shows(await visit("/timeline"), "created the topic orders");
});
