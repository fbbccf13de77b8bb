// One sandbox's mount. All that is known of it lies in one folder, so that any process finds it again:
//
//   $XDG_STATE_HOME/hermitfs/openclaw/NAME/scope.json   what it was mounted with
//                                          workdir      its folder in the sandbox, if the image chose that
//                                          workspace/   the mountpoint, once it has been mounted

import { execFile } from "node:child_process";
import { createHash, randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import fs from "node:fs/promises";
import os from "node:os";
import path from "node:path";

import { hasCode, unlessMissing } from "./errors.ts";
import { continuing, identityOf, type Scope } from "./scope.ts";

const FUSE_SUPER_MAGIC = 0x65735546;

// Nobody is there to decide about files that an image brings. The daemon ends once its machine is gone, and the
// next call's mount then restores the work into a new one.
const MOUNT_FLAGS = ["--agent-writes", "--no-adopt", "--end-with-machine"];

// The `hermitfs mount` runs under way, by mountpoint: tool calls that find a dead mount share one.
const starting = new Map<string, Promise<void>>();

function stateHome(): string {
  const chosen = process.env.XDG_STATE_HOME ?? "";
  return path.isAbsolute(chosen) ? chosen : path.join(os.homedir(), ".local/state");
}

export class Mount {
  readonly program: string;
  readonly point: string;
  private readonly folder: string;
  private readonly scopeFile: string;
  private readonly workdirFile: string;
  private readonly log: (message: string) => void;

  constructor(name: string, program: string, log: (message: string) => void) {
    this.program = program;
    this.log = log;
    this.folder = path.join(stateHome(), "hermitfs/openclaw", name);
    this.point = path.join(this.folder, "workspace");
    this.scopeFile = path.join(this.folder, "scope.json");
    this.workdirFile = path.join(this.folder, "workdir");
  }

  /** Runs for every turn of an agent. With the mount up and its settings as before, it starts no process. */
  async open(wanted: Scope): Promise<void> {
    const stored = await this.storedScope();
    const scope = stored ? continuing(stored, wanted) : wanted;
    const { described, keyFiles } = this.withKeysInFiles(scope);
    const text = JSON.stringify(described);
    if (text !== JSON.stringify(stored)) {
      if (stored && identityOf(stored) !== identityOf(scope) && (await this.wasMounted())) {
        throw new Error(
          `This sandbox was made as (${identityOf(stored)}), but the settings now say (${identityOf(scope)}). ` +
            "Change them back, or run `openclaw sandbox recreate`.",
        );
      }
      await this.replaceScope(text, keyFiles);
    }
    await this.revive();
  }

  /** Mounts again after a reboot, a killed daemon, or the end of a lease. */
  async revive(): Promise<void> {
    if (await this.isLive()) return;
    const start = starting.get(this.point) ?? this.start().finally(() => starting.delete(this.point));
    starting.set(this.point, start);
    await start;
  }

  async isLive(): Promise<boolean> {
    return (await this.state()) === "live";
  }

  async storedScope(): Promise<Scope | undefined> {
    const text = await unlessMissing(fs.readFile(this.scopeFile, "utf8"));
    return text === undefined ? undefined : (JSON.parse(text) as Scope);
  }

  /** The mounted folder's path in the sandbox. Only the first call after a mount starts a process. */
  async workdir(): Promise<string> {
    const known = this.knownWorkdir();
    if (known) return known;
    const status = JSON.parse(await this.run(["status", this.point, "--json"])) as { remote_dir: string };
    const draft = `${this.workdirFile}.${randomUUID()}`;
    await fs.writeFile(draft, status.remote_dir);
    await fs.rename(draft, this.workdirFile);
    return status.remote_dir;
  }

  knownWorkdir(): string | undefined {
    try {
      return readFileSync(this.workdirFile, "utf8");
    } catch (error) {
      if (hasCode(error, "ENOENT")) return undefined;
      throw error;
    }
  }

  async remove(): Promise<void> {
    await this.unmount();
    try {
      // Without --force, which would end a running job: OpenClaw's pruning comes here too.
      if (await this.storedScope()) await this.hermitfs("recreate", `openclaw://${this.scopeFile}`);
    } catch (error) {
      // It never came up, or hermitfs has removed it already.
      if (!String(error).includes("is not on record")) throw error;
    }
    // Fails if anything is there, so that the recursive removal can never reach into a workspace.
    await unlessMissing(fs.rmdir(this.point));
    await fs.rm(this.folder, { recursive: true, force: true });
  }

  /** ssh reads keys only from files. Each is named after its content, so a new key is a new scope. */
  private withKeysInFiles(scope: Scope): { described: Scope; keyFiles: Map<string, string> } {
    const ssh = { ...scope.sandbox.ssh };
    const keyFiles = new Map<string, string>();
    for (const kind of ["identity", "certificate", "knownHosts"]) {
      const data = ssh[`${kind}Data`];
      if (typeof data !== "string") continue;
      const file = path.join(this.folder, `${kind}-${createHash("sha256").update(data).digest("hex").slice(0, 16)}`);
      keyFiles.set(file, `${data.trim().replace(/\r\n?|(\\r)?\\n/g, "\n")}\n`);
      Object.assign(ssh, { [`${kind}File`]: file, [`${kind}Data`]: undefined });
    }
    return { described: { ...scope, sandbox: { ...scope.sandbox, ssh } }, keyFiles };
  }

  /** hermitfs checks the new settings first: a mistake in them leaves the mount as it is. */
  private async replaceScope(text: string, keyFiles: Map<string, string>): Promise<void> {
    const draft = `${this.scopeFile}.new`;
    const files = new Map([...keyFiles, [draft, text]]);
    await fs.mkdir(this.folder, { recursive: true, mode: 0o700 });
    for (const [file, content] of files) await fs.writeFile(file, content, { mode: 0o600, flush: true });
    await this.run(["explain", `openclaw://${draft}`]);
    await this.unmount();
    await fs.rename(draft, this.scopeFile);
    for (const name of await fs.readdir(this.folder)) {
      const file = path.join(this.folder, name);
      if (file !== this.point && file !== this.scopeFile && !keyFiles.has(file)) await fs.unlink(file);
    }
  }

  private async wasMounted(): Promise<boolean> {
    return (await fs.readdir(this.folder)).includes(path.basename(this.point));
  }

  private async start(): Promise<void> {
    const first = !(await this.wasMounted());
    if (first) await fs.mkdir(this.point, { mode: 0o700 });
    await fs.rm(this.workdirFile, { force: true }); // this mount may make a new sandbox
    try {
      await this.hermitfs("mount", `openclaw://${this.scopeFile}`, this.point, ...MOUNT_FLAGS);
    } catch (error) {
      if (await this.isLive()) return; // another process was quicker
      if (first) await fs.rmdir(this.point);
      throw error;
    }
  }

  private async unmount(): Promise<void> {
    if ((await this.state()) !== "absent") await this.hermitfs("unmount", this.point);
  }

  /** statfs always reaches the daemon, and never waits for the sandbox. */
  private async state(): Promise<"live" | "dead" | "absent"> {
    const isFuse = async (folder: string): Promise<boolean> => (await fs.statfs(folder)).type === FUSE_SUPER_MAGIC;
    try {
      if (!(await isFuse(this.point))) return "absent";
      // The user's home may lie on another FUSE filesystem.
      const bare = (await isFuse(this.folder)) && (await fs.stat(this.point)).dev === (await fs.stat(this.folder)).dev;
      return bare ? "absent" : "live";
    } catch (error) {
      return hasCode(error, "ENOENT") ? "absent" : "dead";
    }
  }

  /** Its notices name what was left out of a seed and where work was saved, so they go to the log. */
  private async hermitfs(...args: string[]): Promise<void> {
    const output = await this.run(args);
    if (output) this.log(output);
  }

  private run(args: string[]): Promise<string> {
    const missing = `Cannot find ${this.program}: set plugins.entries.hermitfs.config.hermitfs to its path.`;
    return new Promise((resolve, reject) => {
      execFile(this.program, args, (error, stdout, stderr) => {
        if (error) reject(new Error(error.code === "ENOENT" ? missing : stderr.trim() || error.message));
        else resolve((stdout + stderr).trim());
      }).stdin?.end();
    });
  }
}
