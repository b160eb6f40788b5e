/** Reads a sidecar's stamp file. docs/near-cache.md has the format. */

import { closeSync, constants, fstatSync, lstatSync, openSync, readSync } from "node:fs";
import type { StampFile } from "./generated/pannier/v1/cache.js";

const MAGIC = "PANNIER1";
const WORD_BYTES = 8;
const ID_WORD = 1;
const MOMENT_WORD = 2;
const INODE_WORD = 3;
// A sidecar that starts waits this long before it answers.
const CHECK_MS = 1;

const word = new BigUint64Array(1);
const wordBytes = Buffer.from(word.buffer);

/**
 * Node cannot map memory, so each stamp costs one `pread` of the file.
 *
 * A file that has been deleted or replaced is out of a later sidecar's reach, so only the one that
 * is at the path is read.
 */
export class Stamps {
  readonly id: bigint;
  readonly #path: string;
  #file: { readonly descriptor: number; readonly inode: bigint } | undefined;
  #checkedAt = -Infinity;

  constructor({ path = "", id = 0n }: StampFile) {
    this.id = id;
    this.#path = path;
  }

  /** Whether this process sees the very file that the sidecar writes. */
  isReadable(now: number): boolean {
    if (now - this.#checkedAt >= CHECK_MS) {
      this.#checkedAt = now;
      try {
        this.#follow();
      } catch {
        // The file is not ours to read.
        this.close();
      }
    }
    return this.#file !== undefined;
  }

  holds(slot: number, stamp: bigint): boolean {
    return this.#read(slot) && word[0] === stamp;
  }

  moment(): bigint {
    return this.holds(ID_WORD, this.id) && this.#read(MOMENT_WORD) ? (word[0] as bigint) : 0n;
  }

  close(): void {
    if (this.#file) closeSync(this.#file.descriptor);
    this.#file = undefined;
  }

  /** Lets go of a file that has left the path, and opens the sidecar's if that is there. */
  #follow(): void {
    const found = lstatSync(this.#path, { bigint: true, throwIfNoEntry: false });
    if (found?.ino === this.#file?.inode) return;
    this.close();
    if (!found) return;
    const flags = constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOFOLLOW;
    const descriptor = openSync(this.#path, flags);
    const inode = fstatSync(descriptor, { bigint: true }).ino;
    this.#file = { descriptor, inode };
    const isTheSidecars =
      this.#read(0) &&
      wordBytes.toString() === MAGIC &&
      this.holds(ID_WORD, this.id) &&
      this.holds(INODE_WORD, BigInt.asUintN(64, inode));
    if (!isTheSidecars) this.close();
  }

  #read(slot: number): boolean {
    const file = this.#file;
    if (!file) return false;
    return readSync(file.descriptor, wordBytes, 0, WORD_BYTES, slot * WORD_BYTES) === WORD_BYTES;
  }
}
