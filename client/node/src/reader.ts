/** Reads of one namespace, as the sidecar's own replies. It fills the near cache with them. */

import { methods } from "./connection.js";
import type { CallOptions, Context } from "./context.js";
import { errorOf } from "./errors.js";
import {
  type GetRequest,
  type GetResponse,
  Outcome,
  WhenLoading,
} from "./generated/pannier/v1/cache.js";
import { checkName, split } from "./limits.js";
import type { Copies, Copy, Sent } from "./near.js";
import type { OnLate } from "./read-stream.js";
import { type Patience, within } from "./waiting.js";

export interface ReadOptions extends CallOptions {
  /** From a `set` or an `invalidate` on any pod. The reply is no older than that change. */
  consistencyToken?: string;
}

export type Replies = Map<string, GetResponse>;
type Asking = Pick<GetRequest, "consistencyToken" | "wantLease" | "whenLoading" | "undecodable">;

export class Reader {
  readonly #copies: Copies;

  constructor(
    readonly context: Context,
    readonly namespace: string,
  ) {
    this.#copies = context.near.copiesOf(namespace);
  }

  nearHit(key: string, options: ReadOptions | undefined): Copy | undefined {
    options?.signal?.throwIfAborted();
    if (options?.consistencyToken) return undefined;
    const copy = this.context.near.hit(this.#copies, key);
    if (copy) this.context.counts.nearHits++;
    return copy;
  }

  async ask(
    key: string,
    asking: Asking | undefined,
    patience: Patience,
    onLate?: OnLate,
  ): Promise<GetResponse> {
    const { link, near } = this.context;
    const request = {
      namespace: this.namespace,
      key: checkName(key),
      consistencyToken: asking?.consistencyToken,
      wantLease: asking?.wantLease,
      whenLoading: asking?.whenLoading,
      undecodable: asking?.undecodable,
      wantReuse: near.isWanted,
      nearHits: this.#copies.takeHits(key),
      otherNearHits: this.#copies.takeDroppedHits(),
    };
    const sent = near.sending();
    const reply = await link.read(request, patience, onLate);
    if (reply.outcome === Outcome.OUTCOME_FAILED) throw errorOf(reply.failure);
    this.#note(key, reply, sent);
    return reply;
  }

  /** Gives every key's reply, also those that failed. `patience` is called for each request. */
  async askMany(keys: string[], asking: Asking, patience: () => Patience): Promise<Replies> {
    const replies: Replies = new Map();
    if (keys.length === 0) return replies;
    const limits = await this.context.link.limits(patience());
    for (let part of split(keys, limits, Buffer.byteLength)) {
      while (part.length) {
        for (const [key, reply] of await this.#askPart(part, asking, patience())) {
          replies.set(key, reply);
        }
        const again = part.filter((key) => replies.get(key)?.failure?.didNotFit);
        part = again.length < part.length ? again : [];
      }
    }
    return replies;
  }

  /** Asks once for keys that fit one request. `onLate` takes replies that come after an abort. */
  async askSome(
    keys: string[],
    asking: Asking,
    patience: Patience,
    onLate: (replies: Replies) => void,
  ): Promise<Replies> {
    if (keys.length === 1) {
      const repliesOf = (reply: GetResponse) => new Map([[keys[0] as string, reply]]);
      const takeLate = (reply: GetResponse) => onLate(repliesOf(reply));
      return repliesOf(await this.ask(keys[0] as string, asking, patience, takeLate));
    }
    const { signal } = patience;
    const mayWait = asking.whenLoading !== WhenLoading.WHEN_LOADING_RETURN;
    if (!signal || mayWait) return this.#askPart(keys, asking, patience);
    // A cancelled call has no reply, so one that waits for no load is left to end by itself.
    signal.throwIfAborted();
    const replies = this.#askPart(keys, asking, { ...patience, signal: undefined });
    return within(replies, { deadline: Infinity, signal }).catch((error) => {
      replies.then(onLate, () => {});
      throw error;
    });
  }

  async #askPart(keys: string[], asking: Asking, patience: Patience): Promise<Replies> {
    const { link, near } = this.context;
    const request = {
      ...asking,
      namespace: this.namespace,
      keys,
      wantReuse: near.isWanted,
      nearHits: near.isWanted ? keys.map((key) => this.#copies.takeHits(key)) : [],
      otherNearHits: this.#copies.takeDroppedHits(),
    };
    const sent = near.sending();
    const { results } = await link.call(methods.getMany, request, patience);
    const replies: Replies = new Map();
    for (const [index, key] of keys.entries()) {
      const reply = results?.[index] ?? { outcome: Outcome.OUTCOME_FAILED };
      this.#note(key, reply, sent);
      replies.set(key, reply);
    }
    return replies;
  }

  #note(key: string, reply: GetResponse, sent: Sent): void {
    if (isAnswer(reply) && !reply.lease?.length) this.context.counts.sidecarHits++;
    this.context.near.keep(this.#copies, key, reply, sent);
  }
}

/** Whether a reply has a value or says "not found". */
export function isAnswer({ outcome }: GetResponse): boolean {
  return outcome === Outcome.OUTCOME_FOUND || outcome === Outcome.OUTCOME_NOT_FOUND;
}

export function valueIn({ outcome, value }: GetResponse): Uint8Array | undefined {
  return outcome === Outcome.OUTCOME_FOUND ? value : undefined;
}
