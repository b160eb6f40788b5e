// The ways in which applications put Keyv over a store, behind cache-manager's names.

import { CACHE_MANAGER, CacheModule } from "@nestjs/cache-manager";
import { NestFactory } from "@nestjs/core";
import { createCache } from "cache-manager";
import { Cacheable } from "cacheable";
import Keyv5, { type KeyvOptions, type KeyvStoreAdapter } from "keyv";
import { Keyv as Keyv6 } from "keyv6";

export interface Cache {
  get(key: string): Promise<unknown>;
  mget(keys: string[]): Promise<unknown[]>;
  has(key: string): Promise<boolean>;
  set(key: string, value: unknown, ttl?: number): Promise<unknown>;
  mset(entries: { key: string; value: unknown }[]): Promise<unknown>;
  del(key: string): Promise<unknown>;
  mdel(keys: string[]): Promise<unknown>;
  clear(): Promise<unknown>;
  wrap(key: string, load: () => Promise<string>): Promise<unknown>;
}

export function keyvOf(major: number, store: KeyvStoreAdapter, options?: KeyvOptions): Keyv5 {
  if (major === 5) return new Keyv5(store, options);
  return new Keyv6(store, { namespace: options?.namespace }) as unknown as Keyv5;
}

function alone(keyv: Keyv5 | Cacheable): Cache {
  const cache = keyv as Keyv5;
  return {
    get: (key) => cache.get(key),
    mget: (keys) => cache.getMany(keys),
    has: (key) => cache.has(key),
    set: (key, value, ttl) => cache.set(key, value, ttl),
    // @keyv/redis 5 gives nothing, against Keyv's own types.
    mset: async (entries) => void (await cache.setMany(entries)),
    del: (key) => cache.delete(key),
    mdel: (keys) => cache.deleteMany(keys),
    clear: () => cache.clear(),
    async wrap(key, load) {
      if (keyv instanceof Cacheable) return keyv.getOrSet(key, load);
      const cached = await cache.get(key);
      if (cached !== undefined) return cached;
      const loaded = await load();
      await cache.set(key, loaded);
      return loaded;
    },
  };
}

function managed(cache: ReturnType<typeof createCache>): Cache {
  return { ...cache, has: async (key) => (await cache.ttl(key)) !== undefined };
}

async function inNest(stores: Keyv5): Promise<Cache> {
  const module = CacheModule.register({ stores });
  const app = await NestFactory.createApplicationContext(module, { logger: false });
  return managed(app.get(CACHE_MANAGER));
}

const LAYERS = {
  alone,
  "under cache-manager": (keyv: Keyv5) => managed(createCache({ stores: [keyv] })),
  "under cacheable": (keyv: Keyv5) => alone(new Cacheable({ primary: keyv })),
  "under NestJS": inNest,
};

export const STACKS = [5, 6].flatMap((major) =>
  Object.entries(LAYERS).map(([layer, over]) => ({ name: `Keyv ${major} ${layer}`, major, over })),
);
export type Stack = (typeof STACKS)[number];
