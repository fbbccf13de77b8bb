// File operations confined to one mount. Paths are the sandbox's.
//
// Each one pins the file's folder with a descriptor, checks where that really is, and then works
// through /proc/self/fd without following a last link. OpenClaw's `root()` confines too, but with
// hundreds of synchronous calls, any of which would stop the whole Gateway while the link is down.

import { randomUUID } from "node:crypto";
import { constants, type Stats } from "node:fs";
import fs from "node:fs/promises";
import path from "node:path";
import { type FileStat, SANDBOX_COMMAND_MAX_BUFFER_BYTES } from "openclaw/plugin-sdk/sandbox";

import { hasCode, unlessMissing } from "./errors.ts";

/** Throws if the path may not be changed. It is asked again once links are resolved. */
export type Guard = (file: string) => void;

const { O_DIRECTORY, O_NOFOLLOW, O_NONBLOCK, O_RDONLY } = constants;
const O_PATH = 0o10000000; // Node has no name for it

export function isWithin(folder: string, file: string): boolean {
  return file === folder || file.startsWith(`${folder}/`);
}

// A second name could be one that the guard protects, or in mirror mode one outside the workspace.
function requirePlainFile(stats: Stats, file: string): void {
  if (stats.isSymbolicLink()) throw new Error(`${file} is a symlink: use the file that it points to.`);
  if (!stats.isFile()) throw new Error(`${file} is not a regular file.`);
  if (stats.nlink > 1) throw new Error(`Hardlinked path is not allowed in the sandbox: ${file}`);
}

export function withinLimit(file: string, data: Buffer, maxBytes: number): Buffer {
  if (data.length > maxBytes) throw new RangeError(`${file} is larger than ${String(maxBytes)} bytes.`);
  return data;
}

export interface Reader {
  stat(file: string, signal?: AbortSignal): Promise<FileStat | null>;
  list(folder: string, signal?: AbortSignal): Promise<{ name: string; isDirectory: boolean }[]>;
  read(file: string, maxBytes?: number, signal?: AbortSignal): Promise<Buffer>;
}

export class Workspace implements Reader {
  readonly root: string;
  private readonly mountpoint: string;
  private readonly ready: () => Promise<void>;

  constructor(mountpoint: string, root: string, ready: () => Promise<void>) {
    this.mountpoint = mountpoint;
    this.root = root;
    this.ready = ready;
  }

  async stat(file: string): Promise<FileStat | null> {
    const stats = await unlessMissing(this.at(file, (entry) => fs.lstat(entry)));
    if (!stats) return null;
    // A link to a folder counts as that folder, since paths may lead through it.
    const isFolder = stats.isDirectory() || (stats.isSymbolicLink() && (await this.isFolder(file)));
    const type = isFolder ? "directory" : stats.isFile() ? "file" : "other";
    return { type, size: stats.size, mtimeMs: stats.mtimeMs };
  }

  isFolder(folder: string): Promise<boolean> {
    return this.inside(folder, () => Promise.resolve(true)).catch(() => false);
  }

  /** The same text for all the ways to reach one file. */
  async identify(file: string): Promise<string> {
    return (await unlessMissing(this.at(file, (_, real) => Promise.resolve(real)))) ?? file;
  }

  list(folder: string): Promise<{ name: string; isDirectory: boolean }[]> {
    return this.inside(folder, async (pinned) => {
      const entries = await fs.readdir(pinned, { withFileTypes: true });
      return entries.map((entry) => ({ name: entry.name, isDirectory: entry.isDirectory() }));
    });
  }

  read(file: string, maxBytes = SANDBOX_COMMAND_MAX_BUFFER_BYTES): Promise<Buffer> {
    return this.at(file, async (entry) => {
      requirePlainFile(await fs.lstat(entry), file);
      const handle = await fs.open(entry, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
      // The size is the sandbox's word and may change, so the limit is on what is read.
      const data = Buffer.concat((await handle.createReadStream({ end: maxBytes }).toArray()) as Buffer[]);
      return withinLimit(file, data, maxBytes);
    });
  }

  /** By way of a temporary file, so that a full disk or a lost link leaves the old content whole. */
  replace(file: string, data: Buffer, guard: Guard): Promise<void> {
    return this.change(file, guard, async (entry) => {
      const old = await unlessMissing(fs.lstat(entry));
      if (old) requirePlainFile(old, file);
      const draft = path.join(path.dirname(entry), `.write-${randomUUID()}.tmp`);
      try {
        // Nothing else has this name, and O_EXCL would cost a round trip.
        await store(draft, constants.O_CREAT, data, old?.mode);
        await fs.rename(draft, entry);
      } catch (error) {
        await fs.unlink(draft).catch(() => undefined);
        throw error;
      }
    });
  }

  create(file: string, data: Buffer, guard: Guard): Promise<"created" | "exists"> {
    return this.change(file, guard, async (entry) => {
      try {
        await store(entry, constants.O_CREAT | constants.O_EXCL, data);
        return "created";
      } catch (error) {
        if (hasCode(error, "EEXIST")) return "exists";
        throw error;
      }
    });
  }

  async makeFolders(folder: string, guard: Guard): Promise<void> {
    guard(folder);
    if (folder === this.root || (await unlessMissing(this.inside(folder, () => Promise.resolve(true))))) return;
    await this.makeFolders(path.dirname(folder), guard);
    await this.change(folder, guard, (entry) => fs.mkdir(entry, { recursive: true }));
  }

  async remove(file: string, options: { recursive: boolean; force: boolean }, guard: Guard): Promise<void> {
    const removal = this.change(file, guard, (entry) => fs.rm(entry, options));
    await (options.force ? unlessMissing(removal) : removal);
  }

  rename(from: string, to: string, guard: Guard): Promise<void> {
    return this.change(from, guard, (source) => this.change(to, guard, (target) => fs.rename(source, target)));
  }

  private async change<T>(file: string, guard: Guard, act: (entry: string) => Promise<T>): Promise<T> {
    guard(file);
    return this.at(file, (entry, real) => {
      guard(real);
      return act(entry);
    });
  }

  private at<T>(file: string, act: (entry: string, real: string) => Promise<T>): Promise<T> {
    const [folder, name] = file === this.root ? [file, "."] : [path.dirname(file), path.basename(file)];
    return this.inside(folder, (pinned, real) => act(`${pinned}/${name}`, path.join(real, name)));
  }

  /** `act` gets the host's path to the pinned folder, and the sandbox's path to it without links. */
  private async inside<T>(folder: string, act: (pinned: string, real: string) => Promise<T>): Promise<T> {
    const escapes = (): Error => new Error(`Sandbox path escapes the workspace: ${folder}`);
    if (!isWithin(this.root, folder)) throw escapes();
    await this.ready();
    // By way of the parent, since the state folder's own path may hold links.
    const parent = await fs.realpath(path.dirname(this.mountpoint));
    const top = path.join(parent, path.basename(this.mountpoint));
    const onHost = path.join(top, path.relative(this.root, folder));
    const handle = await fs.open(onHost, O_PATH | O_DIRECTORY).catch(renaming(top, this.root));
    try {
      const pinned = `/proc/self/fd/${String(handle.fd)}`;
      const [link, stats, around] = await Promise.all([fs.readlink(pinned), handle.stat(), fs.stat(parent)]);
      // The kernel adds this to a name that the daemon has just told it to forget.
      const real = link.replace(/ \(deleted\)$/, "");
      if (!isWithin(top, real)) throw escapes();
      if (stats.dev === around.dev) throw new Error(`The sandbox was unmounted from ${top}: try again.`);
      return await act(pinned, path.join(this.root, path.relative(top, real))).catch(renaming(pinned, folder));
    } finally {
      await handle.close();
    }
  }
}

/** The model knows only the sandbox's paths, so those are what errors name. */
function renaming(hostPath: string, sandboxPath: string): (error: unknown) => never {
  return (error) => {
    if (error instanceof Error) error.message = error.message.split(hostPath).join(sandboxPath);
    throw error;
  };
}

async function store(entry: string, flags: number, data: Buffer, mode?: number): Promise<void> {
  const handle = await fs.open(entry, flags | constants.O_WRONLY | O_NOFOLLOW, mode === undefined ? 0o666 : 0o600);
  try {
    await handle.writeFile(data);
    if (mode !== undefined) await handle.chmod(mode & 0o777);
    await handle.sync();
  } finally {
    await handle.close();
  }
}
