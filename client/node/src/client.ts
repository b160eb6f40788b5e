import type { ConnectionOptions } from "node:tls";
import { bytes, type Codec } from "./codecs.js";
import { Context, type Settings, type Stats } from "./context.js";
import { checkName } from "./limits.js";
import { Namespace } from "./namespace.js";
import { Target } from "./target.js";
import { positive } from "./waiting.js";

const DEFAULT_ADDRESS = "127.0.0.1:7420";

export interface ClientOptions extends Partial<Settings> {
  /** For a `host:port` that asks for one. The default is `$PANNIER_TOKEN`. */
  token?: string;
  /** For a `host:port` that serves TLS. `{}` trusts the system's authorities. */
  tls?: ConnectionOptions;
}

/** A pod's sidecar. Make one for the process. It connects on first use. */
export class Client {
  readonly address: string;
  readonly #context: Context;

  /** Takes `host:port`, `unix:///path` or `off`; by default `$PANNIER_ADDRESS`, or 127.0.0.1:7420. */
  constructor(address?: string, options: ClientOptions = {}) {
    if (typeof (address ?? "") !== "string") throw new TypeError("an address is a string");
    const {
      timeoutMs = 5000,
      loadTimeoutMs = 60_000,
      connectWaitMs = 2000,
      nearCacheBytes = 32 << 20,
    } = options;
    if (!(connectWaitMs >= 0 && nearCacheBytes >= 0)) {
      throw new RangeError("connectWaitMs and nearCacheBytes must be 0 or more");
    }
    this.address = (address || process.env.PANNIER_ADDRESS || DEFAULT_ADDRESS).trim();
    const token = (options.token ?? process.env.PANNIER_TOKEN ?? "").trim();
    this.#context = new Context(new Target(this.address, token, options.tls), {
      timeoutMs: positive("timeoutMs", timeoutMs),
      loadTimeoutMs: positive("loadTimeoutMs", loadTimeoutMs),
      connectWaitMs,
      nearCacheBytes,
    });
  }

  /** @internal */
  get context(): Context {
    return this.#context;
  }

  get nearCacheUsedBytes(): number {
    return this.#context.near.usedBytes;
  }

  /** A namespace from the sidecar's settings. Its values are Buffers, unless it has a codec. */
  namespace(name: string): Namespace<Buffer>;
  namespace<T>(name: string, codec: Codec<T>): Namespace<T>;
  namespace(name: string, codec: Codec<unknown> = bytes): Namespace<unknown> {
    if (typeof codec?.encode !== "function" || typeof codec.decode !== "function") {
      throw new TypeError("a codec has encode and decode, as codecs.text and codecs.json() do");
    }
    return new Namespace(this.#context, checkName(name), codec);
  }

  /** What this client has done so far, to pass to your own metrics. */
  stats(): Stats {
    return this.#context.stats();
  }

  /**
   * Closes the connection and empties the near cache. A later call connects again.
   *
   * Kept invalidations get one more try, and the process goes on keeping those that fail it.
   */
  async close(): Promise<void> {
    await this.#context.close();
  }
}
