// gRPC's interop list from @grpc/grpc-js: `node interop_client.js ADDRESS` prints what it saw.
const { once } = require("node:events");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const definition = loader.loadSync(`${__dirname}/interop.proto`, { defaults: true });
const { Interop, Absent } = grpc.loadPackageDefinition(definition).interop;
const connect = (options = {}, Service = Interop) =>
  new Service(process.argv[2], grpc.credentials.createInsecure(), options);
const client = connect();
const gzipping = connect({ "grpc.default_compression_algorithm": grpc.compressionAlgorithms.gzip });

const REQUEST_SIZES = [27182, 8, 1828, 45904];
const REPLY_SIZES = [31415, 9, 2653, 58979];
const NO_COMPRESS = 2;
const zeros = (size) => Buffer.alloc(size);

// Each helper resolves to everything that came back on a call.
function watch(call, replies = []) {
  call.on("data", (reply) => replies.push(reply));
  call.on("error", () => {});
  return new Promise((resolve) =>
    call.on("status", (status) => setImmediate(() => resolve({ ...status, replies }))),
  );
}

function withOneReply(start) {
  const replies = [];
  const call = start((error, reply) => error || replies.push(reply));
  return [call, watch(call, replies)];
}

const unary = (request, stub = client) =>
  withOneReply((done) => stub.Unary(request, done))[1];

function duplex(requests) {
  const call = client.Duplex();
  requests.forEach((request) => call.write(request));
  call.end();
  return watch(call);
}

const sizes = ({ code, replies }) => [code, replies.map((reply) => reply.payload.length)];
const received = ({ code, replies }) => [code, replies.map((reply) => reply.receivedBytes)];

async function statuses(statusMessage) {
  const request = { statusCode: 2, statusMessage };
  return [await unary(request), await duplex([request])].map(({ code, details }) => [code, details]);
}

const cases = {
  empty_unary: async () => sizes(await unary({})),
  async large_unary() {
    const result = await unary({ payload: zeros(271828), replySizes: [314159] });
    return [received(result), sizes(result)];
  },
  async client_streaming() {
    const [call, result] = withOneReply((done) => client.Upload(done));
    REQUEST_SIZES.forEach((size) => call.write({ payload: zeros(size) }));
    call.end();
    return received(await result);
  },
  server_streaming: async () => sizes(await watch(client.Download({ replySizes: REPLY_SIZES }))),
  async ping_pong() {
    const call = client.Duplex();
    const result = watch(call);
    for (const [turn, size] of REQUEST_SIZES.entries()) {
      call.write({ payload: zeros(size), replySizes: [REPLY_SIZES[turn]] });
      await once(call, "data");
    }
    call.end();
    return sizes(await result);
  },
  empty_stream: async () => sizes(await duplex([])),
  status_code_and_message: () => statuses("test status message"),
  special_status_message: () => statuses("\t\n100% \r\n☺ 😈\t\n"),
  unimplemented_method: async () =>
    (await withOneReply((done) => client.Unimplemented({}, done))[1]).code,
  unimplemented_service: async () => (await unary({}, connect({}, Absent))).code,
  async cancel_after_begin() {
    const [call, result] = withOneReply((done) => client.Upload(done));
    call.cancel();
    return (await result).code;
  },
  async cancel_after_first_response() {
    const name = `node ${process.pid}`;
    const observe = (gate) => withOneReply((done) => client.Observe({ name, ...gate }, done))[1];
    const call = client.Duplex();
    const result = watch(call);
    call.write({ replySizes: [31415], gate: name });
    await Promise.all([once(call, "data"), observe({ arrived: 1 })]);
    call.cancel();
    return [(await result).code, (await observe({ cancelled: 1 })).replies[0].cancelled];
  },
  async timeout_on_sleeping_server() {
    const call = client.Duplex({ deadline: Date.now() + 50 });
    call.write({ payload: zeros(27182), gate: "never" });
    return (await watch(call)).code;
  },
  client_compressed_unary: async () => received(await unary({ payload: zeros(271828) }, gzipping)),
  async client_compressed_streaming() {
    const [call, result] = withOneReply((done) => gzipping.Upload(done));
    call.write({ payload: zeros(27182) });
    call.write({ payload: zeros(45904) }, NO_COMPRESS);
    call.end();
    return received(await result);
  },
  async rpc_soak() {
    let total = 0;
    for (let turn = 0; turn < 50; turn++) {
      total += (await unary({ replySizes: [100000] })).replies[0].payload.length;
    }
    return total;
  },
  async channel_soak() {
    let total = 0;
    for (let turn = 0; turn < 20; turn++) {
      const fresh = connect({ "grpc.use_local_subchannel_pool": 1 });
      total += (await unary({ replySizes: [1000] }, fresh)).replies[0].payload.length;
      fresh.close();
    }
    return total;
  },
  shortcut: async () => (await unary({ payload: Buffer.from("hit") })).replies[0].fromShortcut,
};

async function main() {
  const seen = {};
  for (const [name, run] of Object.entries(cases)) seen[name] = await run();
  process.stdout.write(JSON.stringify(seen), () => process.exit());
}

main();
