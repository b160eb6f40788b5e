// Cache-aside with the Node package. Start `pannier serve --config examples/languages.yaml`.
// Install the package as docs/node.md says, and run this file from that project.
import { Client, codecs } from "pannier-client";

const client = new Client();
const profiles = client.namespace("profiles", codecs.text);

let loads = 0;
const load = async (key) => `${key}, load ${++loads}`;

console.log(await profiles.getOrLoad("ada", load));
console.log(await profiles.getOrLoad("ada", load));
// If this fails, the client keeps it, and sends it when the sidecar is back.
await profiles.invalidate("ada").catch((error) => console.error(error.message));
console.log(await profiles.getOrLoad("ada", load));
console.log(`${client.stats().loads} of 3 reads ran the loader`);
