// Opens the console with one kind of login, and checks that the page names the user and goes on refreshing.

import assert from "node:assert/strict";
import { browse, shows, url } from "./browser.js";

const [kind, secret] = process.argv.slice(4);
const logins = {
  password: { httpCredentials: { username: "alice", password: secret } },
  token: { httpCredentials: { username: "", password: secret } },
  certificate: { clientCertificates: [{ origin: url, certPath: secret, keyPath: secret }] },
};

await browse(async (open) => {
  const stranger = await open({ ignoreHTTPSErrors: true, httpCredentials: { username: "alice", password: "wrong" } });
  assert.ok([401, 403].includes((await stranger.goto(url)).status()));

  const page = await open({ ignoreHTTPSErrors: true, ...logins[kind] });
  await page.goto(`${url}/records?topic=${kind}&index=0`);
  await page.locator("header").filter({ hasText: "alice" }).waitFor();
  await shows(page, "before-login");
  console.log("logged in");
  await shows(page, "after-login");
  await page.goto(`${url}/search?topic=${kind}&text=after`);
  await shows(page, /The search has ended\.\s*1 record matches\./);
  assert.equal((await page.goto(`${url}/clients`)).status(), 403);
});
