/** gRPC's framing and statuses, on one HTTP/2 stream. */

import { type ClientHttp2Stream, constants, type IncomingHttpHeaders } from "node:http2";
import { unescape as decodePercents } from "node:querystring";
import { BinaryWriter } from "@bufbuild/protobuf/wire";
import { BrokenConnection, errorOf, PannierError } from "./errors.js";
import type { MessageFns } from "./generated/pannier/v1/cache.js";

// Whether the message is compressed, and its length.
const PREFIX_BYTES = 5;

export interface Method<Request, Response> {
  readonly name: string;
  readonly requestType: MessageFns<Request>;
  readonly responseType: MessageFns<Response>;
}

/** What the client uses of the globals through which all copies of @opentelemetry/api 1.x meet. */
interface OpenTelemetry {
  context?: { active(): { getValue(key: symbol): Span | undefined } };
}
interface Span {
  spanContext(): { traceId: string; spanId: string; traceFlags: number };
}

const OPEN_TELEMETRY = Symbol.for("opentelemetry.js.api.1");
const ACTIVE_SPAN = Symbol.for("OpenTelemetry Context Key SPAN");
// An id of zeros means that there is no trace.
const TRACEPARENT = /^00-(?!0+-)[\da-f]{32}-(?!0+-)[\da-f]{16}-0[01]$/;

/** The caller's W3C trace context, if the application has OpenTelemetry. Nothing is imported. */
export function callersTraceparent(): string | undefined {
  const api = (globalThis as { [OPEN_TELEMETRY]?: OpenTelemetry })[OPEN_TELEMETRY];
  const span = api?.context?.active().getValue(ACTIVE_SPAN)?.spanContext();
  if (!span) return undefined;
  const traceparent = `00-${span.traceId}-${span.spanId}-0${span.traceFlags & 1}`.toLowerCase();
  return TRACEPARENT.test(traceparent) ? traceparent : undefined;
}

export function frame<T>(type: MessageFns<T>, message: T): Buffer {
  const body = type.encode(message, new BinaryWriter()).finish();
  const framed = Buffer.allocUnsafe(PREFIX_BYTES + body.length);
  framed[0] = 0;
  framed.writeUInt32BE(body.length, 1);
  framed.set(body, PREFIX_BYTES);
  return framed;
}

/** Passes on each message of a call, and then its end, with an error unless its status is OK. */
export function receive<T>(
  stream: ClientHttp2Stream,
  type: MessageFns<T>,
  onMessage: (message: T) => void,
  onEnd: (error?: Error) => void,
): void {
  let trailers: IncomingHttpHeaders | undefined;
  let cause = "the connection was closed";

  const take = messageReader((message) => onMessage(type.decode(message)));

  stream.on("data", (chunk: Buffer) => {
    try {
      take(chunk);
    } catch (error) {
      stream.destroy(error as Error);
    }
  });
  stream.on("response", (headers) => {
    if ("grpc-status" in headers || headers[":status"] !== 200) trailers = headers;
  });
  stream.on("trailers", (headers) => {
    trailers = headers;
  });
  stream.on("error", (error: Error) => {
    cause = (error.cause instanceof Error ? error.cause : error).message || cause;
  });
  // A call that streams its requests stays half open until this side ends too.
  stream.on("end", () => stream.end());
  stream.on("close", () => {
    const isRefused = stream.pending || stream.rstCode === constants.NGHTTP2_REFUSED_STREAM;
    onEnd(trailers ? errorIn(trailers) : new BrokenConnection(cause, !isRefused));
  });
}

/** Cuts a stream's chunks into messages. Only a message that spans chunks is copied, and once. */
function messageReader(onMessage: (message: Buffer) => void): (chunk: Buffer) => void {
  let isPrefix = true;
  let size = PREFIX_BYTES;
  let partial: Buffer | undefined;
  let filled = 0;
  return (chunk) => {
    for (let at = 0; at < chunk.length || size === 0; ) {
      const end = at + size - filled;
      // A large message takes most chunks whole, and each view is one more object.
      let piece = at === 0 && end >= chunk.length ? chunk : chunk.subarray(at, end);
      at += piece.length;
      if (piece.length < size) {
        partial ??= Buffer.allocUnsafe(size);
        partial.set(piece, filled);
        filled += piece.length;
        if (filled < size) return;
        [piece, partial, filled] = [partial, undefined, 0];
      }
      size = isPrefix ? piece.readUInt32BE(1) : PREFIX_BYTES;
      isPrefix = !isPrefix;
      if (isPrefix) onMessage(piece);
    }
  };
}

function errorIn(trailers: IncomingHttpHeaders): PannierError | undefined {
  const code = Number(trailers["grpc-status"]);
  if (Number.isNaN(code)) return new PannierError("what answers there is not a gRPC server");
  if (code === 0) return undefined;
  return errorOf({ code, message: decodePercents(String(trailers["grpc-message"] ?? "")) });
}
