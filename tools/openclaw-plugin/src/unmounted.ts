// Files of the sandbox that its mount does not show. hermitfs's own agent serves them as a command, so
// the image needs no tools for it. src/agent/file_tool.h describes the other end.

import { execFile } from "node:child_process";
import path from "node:path";
import { type FileStat, SANDBOX_COMMAND_MAX_BUFFER_BYTES } from "openclaw/plugin-sdk/sandbox";

import { unlessMissing } from "./errors.ts";
import type { Mount } from "./mount.ts";
import { type Reader, withinLimit } from "./workspace.ts";

const MISSING = 2;

export interface Entry {
  /** From the folder that is replaced. */
  path: string;
  mode: number;
  /** A file's content, or a link's target. */
  data: Buffer;
}

/** Paths are the sandbox's, and lie below `root`. */
export class Unmounted implements Reader {
  private readonly mount: Mount;
  private readonly root: string;
  private readonly ready: () => Promise<void>;

  constructor(mount: Mount, root: string, ready: () => Promise<void>) {
    this.mount = mount;
    this.root = root;
    this.ready = ready;
  }

  async stat(file: string, signal?: AbortSignal): Promise<FileStat | null> {
    const output = await unlessMissing(this.run("stat", file, { signal }));
    if (!output) return null;
    const [type, size, mtimeMs] = output.toString().split(" ");
    const known = type === "file" || type === "directory";
    return { type: known ? type : "other", size: Number(size), mtimeMs: Number(mtimeMs) };
  }

  async list(folder: string, signal?: AbortSignal): Promise<{ name: string; isDirectory: boolean }[]> {
    const entries = (await this.run("list", folder, { signal })).toString().split("\0").slice(0, -1);
    return entries.map((entry) => ({ name: entry.slice(1), isDirectory: entry.startsWith("d") }));
  }

  async read(file: string, maxBytes = SANDBOX_COMMAND_MAX_BUFFER_BYTES, signal?: AbortSignal): Promise<Buffer> {
    const limit = Math.min(maxBytes, SANDBOX_COMMAND_MAX_BUFFER_BYTES);
    return withinLimit(file, await this.run("read", file, { more: [String(limit + 1)], signal }), limit);
  }

  /** Wholly or not at all. Each folder comes before what it holds. */
  async replace(folder: string, entries: Entry[]): Promise<void> {
    await this.run("replace", folder, { input: pack(entries) });
  }

  private async run(
    verb: string,
    file: string,
    { more = [], input, signal }: { more?: string[]; input?: Buffer; signal?: AbortSignal | undefined },
  ): Promise<Buffer> {
    await this.ready();
    const tool = ["hermitfs-agent", "--files", verb, this.root, path.relative(this.root, file), ...more];
    const options = { encoding: "buffer", maxBuffer: SANDBOX_COMMAND_MAX_BUFFER_BYTES + 1, signal } as const;
    return new Promise((resolve, reject) => {
      const child = execFile(this.mount.program, ["exec", this.mount.point, "--", ...tool], options, (error, out, err) => {
        if (!error) resolve(out);
        else if (error.code === MISSING) reject(Object.assign(new Error(`${file} does not exist.`), { code: "ENOENT" }));
        else reject(new Error(`Cannot ${verb} ${file}: ${err.toString().trim() || error.message}`));
      });
      // A command that leaves its input unread has failed, and says why itself.
      child.stdin?.on("error", () => undefined).end(input);
    });
  }
}

export function pack(entries: Entry[]): Buffer {
  const header = ({ path, mode, data }: Entry): Buffer => Buffer.from([path, mode, data.length, ""].join("\0"));
  return Buffer.concat([...entries.flatMap((entry) => [header(entry), entry.data]), Buffer.from("\0")]);
}
