import { bytes, json, text } from "./codecs.js";

export type { InvalidateOptions, Receipt } from "./changes.js";
export { Client, type ClientOptions } from "./client.js";
export type { Codec } from "./codecs.js";
export type { CallOptions, Stats } from "./context.js";
export {
  CodecError,
  DeadlineExceededError,
  InvalidRequestError,
  LimitExceededError,
  PannierError,
  PartialResultError,
  UnavailableError,
  UnreachableError,
} from "./errors.js";
export type { LoadOptions } from "./loading.js";
export type {
  AddOptions,
  BatchLoad,
  BatchLoader,
  Deletion,
  IncrementOptions,
  Loader,
  Namespace,
  Reply,
  SetManyOptions,
  SetOptions,
  SetResult,
  TouchOptions,
} from "./namespace.js";
export type { PrewarmOptions, Progress } from "./prewarm.js";
export type { ReadOptions } from "./reader.js";
export type { Load } from "./reentry.js";

export const codecs = { bytes, text, json };
