// Jest runs this, for tests/clients/test_node.py. No test advances the fake clock.

jest.useFakeTimers();
const { Client, codecs } = require("pannier-client");
const { KeyvPannier } = require("pannier-client/keyv");

const texts = (address, options) => new Client(address, options).namespace("things", codecs.text);

test("calls are answered, and leave no fake timer behind", async () => {
  const things = texts();
  expect(await things.getOrLoad("a", () => "loaded")).toBe("loaded");
  expect(await things.getMany(["a", "b"])).toEqual(new Map([["a", "loaded"]]));
  await things.invalidate("a");
  const store = new KeyvPannier({ namespace: "things" });
  await store.set("b", "stored");
  expect(await store.get("b")).toBe("stored");
  expect(jest.getTimerCount()).toBe(0);
});

test("advancing the fake clock ends no call", async () => {
  const loading = texts().getOrLoad("c", () => "loaded");
  const reading = texts().get("d");
  jest.advanceTimersByTime(3_600_000);
  expect([await loading, await reading]).toEqual(["loaded", undefined]);
});

test("a loader runs once the wait for an absent sidecar is over", async () => {
  const things = texts(`${process.env.PANNIER_ADDRESS}.absent`, { connectWaitMs: 50 });
  expect(await things.getOrLoad("a", () => "loaded")).toBe("loaded");
});
