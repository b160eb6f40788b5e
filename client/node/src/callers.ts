/**
 * Follows each caller through async code, so that what it has learnt stays with it.
 *
 * AsyncLocalStorage only passes a value down, to the work that a function starts. But Keyv 6 and
 * `cacheable` await before they call a store, and the caller who must learn of a miss is above
 * them. So a note also passes up, to the code that called a function and awaits its result:
 *
 *   1. A handler awaits `get`, which awaits a hook, and then the store.
 *   2. The store misses, and adds a note.
 *   3. Its promise settles and `get` resumes, with the note. Then the handler does.
 *
 * A note must not pass through a lock or a queue, where one caller settles what another awaits. V8
 * does not say which promise is a function's own result, so the order of promises is used. A call
 * makes its promise first, and is open until someone awaits that. An `await` or a `then` is part of
 * the latest open call. Where this guess fails, a note is lost on its way up.
 */

import { createHook, executionAsyncResource } from "node:async_hooks";
import { subscribe } from "node:diagnostics_channel";
import type { ServerResponse } from "node:http";
import { promiseHooks } from "node:v8";

// A caller that never ends, such as a polling loop, keeps between this many notes and twice that.
const KEPT_NOTES = 1024;
// Connections and servers outlive the caller that made them, and go on to serve others.
const SHARED = /^(TCP|TCPSERVER|PIPE|PIPESERVER|TLS|UDP)WRAP$|^(HTTP2SESSION|MESSAGEPORT|WORKER)$/;

export interface Note {
  readonly hasEnded: boolean;
}

/** Newest first. Callers share its tail, so it is never changed. */
export interface Notes {
  readonly note: Note;
  /** The last task that had been made when the note was. */
  readonly madeAt: number;
  readonly older: Notes | undefined;
  readonly length: number;
}

export interface Request {
  hasEnded: boolean;
}

/** What is known of a promise, a timer or any other resource whose callback may run. */
class Task {
  id = ++lastId;
  readonly parentId: number;
  readonly request: Request | undefined;
  notes: Notes | undefined;
  /** Until it runs: the promise that it waits for. */
  awaited: Task | undefined = undefined;
  /** The call that it is part of. */
  call: Task | undefined = undefined;
  /** The promise made just before it, which may gather its result, as that of `Promise.all` does. */
  gatherer: Task | undefined = undefined;
  isPromise = false;
  isSettled = false;
  /** For a call: its place among the open ones, its part that ran last, and what it has gathered. */
  place = -1;
  lastRun: Task | undefined = undefined;
  gathered: Notes[] | undefined = undefined;

  constructor(parent?: Task, request = parent?.request) {
    this.parentId = parent?.id ?? 0;
    this.request = request;
    this.notes = parent?.notes;
  }
}

const TASK = Symbol("pannier.task");
type Resource = { [TASK]?: Task };

let isFollowing = false;
let lastId = 0;
let lastResumed: Task | undefined;
/** The calls that have been made since then, and those of them that are open. */
const calls: Task[] = [];
const openCalls: Task[] = [];

/** Starts the hooks, which slow every promise. Only code that runs after this is followed. */
export function followCallers(): void {
  if (isFollowing) return;
  isFollowing = true;
  promiseHooks.createHook({ init: onPromise, settled: onSettled });
  createHook({
    init(_id, type, _triggerId, resource: Resource) {
      if (type !== "PROMISE") resource[TASK] = new Task(SHARED.test(type) ? undefined : current());
    },
  }).enable();
  subscribe("http.server.request.start", (message) => {
    const request = { hasEnded: false };
    (message as { response: ServerResponse }).response.once("finish", () => {
      request.hasEnded = true;
    });
    (executionAsyncResource() as Resource)[TASK] = new Task(undefined, request);
  });
}

export function callersNotes(): Notes | undefined {
  return current().notes;
}

/** The HTTP request that the caller is serving, if any. */
export function callersRequest(): Request | undefined {
  const { request } = current();
  return request?.hasEnded ? undefined : request;
}

/** Gives the caller a note. Call it after an `await`: a socket's callback may serve many callers. */
export function addNote(note: Note): void {
  const task = current();
  let older = task.notes;
  while (older?.note.hasEnded) older = older.older;
  if (older && older.length >= 2 * KEPT_NOTES) {
    const live = since(0, older).filter((each) => !each.note.hasEnded);
    older = live.slice(0, KEPT_NOTES).reduceRight(prepend, undefined);
  }
  task.notes = prepend(older, { note, madeAt: lastId });
}

function current(): Task {
  const resource: Resource = executionAsyncResource();
  resource[TASK] ??= new Task();
  const task = resource[TASK];
  // Any other resource's callback may run in the middle of a call, which must stay open.
  if (task.isPromise && task !== lastResumed) {
    lastResumed = task;
    if (calls.length) calls.length = openCalls.length = 0;
    resume(task);
  }
  return task;
}

/** Takes the notes of the awaited promise, if the code that awaits it also made it. */
function resume(task: Task): void {
  const { awaited, call, gatherer, parentId } = task;
  if (task.place >= 0) {
    // A call runs only to await a promise that it has returned. That goes on from its last part.
    task.id = task.lastRun?.id ?? parentId;
    task.notes = task.lastRun?.notes ?? task.notes;
    task.call = task;
    return;
  }
  if (call && !call.isSettled) call.lastRun = task;
  task.awaited = undefined;
  if (awaited?.parentId !== parentId || !awaited.notes || awaited.notes === task.notes) return;
  task.notes = awaited.notes;
  if (!gatherer || gatherer.isSettled) return;
  gatherer.gathered ??= [];
  gatherer.gathered.push(awaited.notes);
}

function onPromise(promise: object, parent: object | undefined): void {
  const maker = current();
  const task = new Task(maker);
  task.isPromise = true;
  (promise as Resource)[TASK] = task;
  if (!parent) {
    open(task);
    return;
  }
  const awaited = (parent as Resource)[TASK];
  // An awaited call has returned, and so have those that it made.
  if (awaited && awaited.place >= 0 && openCalls[awaited.place] === awaited) {
    openCalls.length = awaited.place;
  }
  task.awaited = awaited;
  task.call = lastPending(openCalls, maker) ?? maker.call;
  task.gatherer = lastPending(calls, maker);
}

/** Gives a promise the notes of the code that settles it, if that code is its own. */
function onSettled(promise: object): void {
  const task = (promise as Resource)[TASK];
  if (!task) return;
  const settler = current();
  const { awaited, gathered } = task;
  // To await a plain value, V8 wraps it in a promise whose parent is the function's own.
  if (awaited) open(awaited);
  if (settler.call === task || settler.gatherer === task || settler.parentId === task.id) {
    task.notes = gathered ? join(settler.notes, gathered, task.id) : settler.notes;
  }
  task.isSettled = true;
  task.awaited = task.call = task.gatherer = task.lastRun = task.gathered = undefined;
}

function open(call: Task): void {
  call.place = openCalls.push(call) - 1;
  calls.push(call);
}

function lastPending(stack: Task[], maker: Task): Task | undefined {
  while (stack.at(-1)?.isSettled) stack.pop();
  const last = stack.at(-1);
  return last?.parentId === maker.id ? last : undefined;
}

/** Adds what each part has gained since the task `id` was made. */
function join(notes: Notes | undefined, parts: Notes[], id: number): Notes | undefined {
  const known = new Set(since(id, notes).map(({ note }) => note));
  const gained = parts.flatMap((part) => since(id, part));
  return gained.filter(({ note }) => !(note.hasEnded || known.has(note))).reduce(prepend, notes);
}

function since(id: number, notes: Notes | undefined): Notes[] {
  const found = [];
  for (let each = notes; each && each.madeAt >= id; each = each.older) found.push(each);
  return found;
}

function prepend(
  older: Notes | undefined,
  { note, madeAt }: Pick<Notes, "note" | "madeAt">,
): Notes | undefined {
  return { note, madeAt, older, length: (older?.length ?? 0) + 1 };
}
