/** While the sidecar is away, callers in one process share their loads. Nothing is cached. */

import { type Patience, within } from "./waiting.js";

/** Encoded values by key. Undefined is "not found". */
export type Values = Map<string, Uint8Array | undefined>;

export class LocalLoads {
  /** A flight that fails resolves to undefined, and then a waiter takes its turn. */
  readonly #flights = new Map<string, Promise<Values | undefined>>();

  /** The loads under way may now be old, so later callers must not join them. */
  forget(): void {
    if (this.#flights.size) this.#flights.clear();
  }

  /** Loads the keys that nobody is loading, and then waits for the others. */
  async share(
    namespace: string,
    keys: string[],
    load: (keys: string[]) => Promise<Values>,
    patience: Patience,
  ): Promise<Values> {
    const idOf = (key: string) => JSON.stringify([namespace, key]);
    const values: Values = new Map();
    for (let rest = keys; rest.length; rest = rest.filter((key) => !values.has(key))) {
      const flights = rest.map((key) => this.#flights.get(idOf(key)));
      const mine = rest.filter((_, index) => !flights[index]);
      const loaded = mine.length ? await this.#fly(mine.map(idOf), load(mine)) : undefined;
      for (const [index, key] of rest.entries()) {
        const flight = flights[index];
        const landed = flight ? await within(flight, patience) : loaded;
        if (landed) values.set(key, landed.get(key));
      }
    }
    return values;
  }

  #fly(ids: string[], loading: Promise<Values>): Promise<Values> {
    const landing = loading.finally(() => {
      for (const id of ids) if (this.#flights.get(id) === flight) this.#flights.delete(id);
    });
    const flight = landing.catch(() => undefined);
    for (const id of ids) this.#flights.set(id, flight);
    return landing;
  }
}
