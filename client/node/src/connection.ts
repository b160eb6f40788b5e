/**
 * One HTTP/2 connection to a sidecar.
 *
 * It never keeps the process alive by itself. Each call does that, through its deadline's timer.
 */

import http2 from "node:http2";
import type { Socket } from "node:net";
import { BrokenConnection, PannierError } from "./errors.js";
import {
  CacheServiceDefinition,
  type DescribeResponse,
  type GetRequest,
  type GetResponse,
  type StampFile,
} from "./generated/pannier/v1/cache.js";
import { callersTraceparent, frame, type Method, receive } from "./grpc.js";
import type { Limits } from "./limits.js";
import { type OnLate, ReadStream } from "./read-stream.js";
import type { Target } from "./target.js";
import { msUntil, type Patience, within } from "./waiting.js";

export const { methods } = CacheServiceDefinition;

// Any reply fits without a round trip for more room.
const WINDOW_BYTES = 1 << 26;
const SETTINGS = { enablePush: false, initialWindowSize: WINDOW_BYTES, maxFrameSize: 1 << 20 };
// Node's default of 10 MB would reset calls whenever a few large values are on their way.
const SESSION_MEGABYTES = 1 << 20;
// The header has room for eight digits.
const MAX_TIMEOUT_MS = 10 ** 8 - 1;

export class Connection {
  limits!: Limits;
  stampFile: StampFile | undefined;
  readonly #target: Target;
  readonly #session: http2.ClientHttp2Session;
  readonly #socket: Socket;
  #reads: ReadStream | undefined;

  /** Connects, and asks the sidecar about itself. */
  static async open(target: Target, patience: Patience): Promise<Connection> {
    const connection = new Connection(target);
    try {
      connection.stampFile = (await connection.describe(patience)).stampFile;
      return connection;
    } catch (error) {
      connection.destroy();
      throw error instanceof BrokenConnection ? new BrokenConnection(error.message, false) : error;
    }
  }

  private constructor(target: Target) {
    this.#target = target;
    this.#socket = target.open();
    this.#session = http2.connect(target.authority, {
      createConnection: () => this.#socket,
      settings: SETTINGS,
      maxSessionMemory: SESSION_MEGABYTES,
    });
    this.#session.unref();
    this.#session.on("connect", (session) => {
      if (!session.destroyed) session.setLocalWindowSize(WINDOW_BYTES);
    });
    // Each call hears of the error through its own stream.
    this.#session.on("error", () => {});
  }

  /** Whether it takes new calls. */
  get isOpen(): boolean {
    return !(this.#session.closed || this.#session.destroyed || this.#reads?.isStopping);
  }

  /** Asks the sidecar about itself, and notes its limits. */
  async describe(patience: Patience): Promise<DescribeResponse> {
    const request = frame(methods.describe.requestType, {});
    const description = await this.call(methods.describe, request, patience);
    this.limits = {
      maxMessageBytes: Number(description.maxMessageBytes),
      maxKeysPerCall: Number(description.maxKeysPerCall),
      maxValueBytes: description.maxValueBytes ?? new Map(),
    };
    return description;
  }

  read(request: GetRequest, patience: Patience, onLate?: OnLate): Promise<GetResponse> {
    if (!this.#reads?.isOpen) {
      const stream = this.#start(methods.getStream.name, Infinity);
      this.#reads = new ReadStream(stream, this.limits);
    }
    return this.#reads.read(request, patience, onLate);
  }

  /** Resolves to the call's last message. */
  async call<Response>(
    method: Pick<Method<unknown, Response>, "name" | "responseType">,
    request: Buffer,
    patience: Patience,
    onMessage?: (message: Response) => void,
  ): Promise<Response> {
    const traceparent = method.name === methods.getMany.name ? callersTraceparent() : undefined;
    const stream = this.#start(method.name, msUntil(patience.deadline), traceparent);
    const reply = new Promise<Response>((resolve, reject) => {
      let last: Response | undefined;
      const take = (message: Response) => {
        last = message;
        try {
          onMessage?.(message);
        } catch (error) {
          reject(error);
        }
      };
      receive(stream, method.responseType, take, (error) => {
        if (last && !error) resolve(last);
        else reject(error ?? new PannierError("the sidecar's reply has no message"));
      });
    });
    stream.end(request);
    try {
      return await within(reply, patience);
    } finally {
      if (!stream.closed) stream.close(http2.constants.NGHTTP2_CANCEL);
    }
  }

  /** Lets the calls that are under way finish. */
  close(): void {
    this.#reads?.close();
    this.#session.close();
  }

  destroy(): void {
    this.#session.destroy();
    this.#socket.destroy();
  }

  #start(method: string, timeoutMs: number, traceparent?: string): http2.ClientHttp2Stream {
    try {
      const stream = this.#session.request({
        ":method": "POST",
        ":path": `/${CacheServiceDefinition.fullName}/${method}`,
        "content-type": "application/grpc",
        te: "trailers",
        ...(timeoutMs <= MAX_TIMEOUT_MS && { "grpc-timeout": `${timeoutMs}m` }),
        ...(traceparent && { traceparent }),
        ...this.#target.headers,
      });
      // Node fails only the stream when the ids have run out. Its call goes to a new connection.
      return stream.on("error", ({ code }: NodeJS.ErrnoException) => {
        if (code === "ERR_HTTP2_OUT_OF_STREAMS") this.close();
      });
    } catch (error) {
      this.close();
      throw new BrokenConnection((error as Error).message, false);
    }
  }
}
