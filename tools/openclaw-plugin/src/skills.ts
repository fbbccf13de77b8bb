// With workspaceAccess "rw", OpenClaw gathers an agent's skills beside its workspace, and tells the
// model to find them in the sandbox. They are sent only when they have changed.

import { createHash } from "node:crypto";
import { constants } from "node:fs";
import fs from "node:fs/promises";
import path from "node:path";
import type { FactoryParams } from "openclaw/plugin-sdk/sandbox";

import { unlessMissing } from "./errors.ts";
import { type Entry, pack, type Unmounted } from "./unmounted.ts";

export const SENT_SKILLS = ".openclaw/sandbox-skills";

const RECEIPT = ".hermitfs-digest";

/** A link is sent as a link, so nothing from outside `top` goes along. */
async function gather(top: string, folder = ""): Promise<Entry[]> {
  const entries: Entry[] = [];
  for (const name of ((await unlessMissing(fs.readdir(path.join(top, folder)))) ?? []).sort()) {
    const [relative, file] = [path.join(folder, name), path.join(top, folder, name)];
    const stats = await fs.lstat(file);
    const add = (data: Buffer): number => entries.push({ path: relative, mode: stats.mode, data });
    if (stats.isFile()) add(await fs.readFile(file));
    if (stats.isSymbolicLink()) add(await fs.readlink(file, "buffer"));
    if (!stats.isDirectory()) continue;
    add(Buffer.alloc(0));
    entries.push(...(await gather(top, relative)));
  }
  return entries;
}

async function send(localDir: string, remoteDir: string, sandbox: Unmounted): Promise<void> {
  const entries = await gather(localDir);
  const digest = createHash("sha256").update(pack(entries)).digest("hex");
  // Whatever is wrong with the receipt, sending mends it or says why not.
  const sent = await sandbox.read(path.join(remoteDir, RECEIPT), 1024).catch(() => undefined);
  const nothingToSend = entries.every(({ mode }) => (mode & constants.S_IFMT) === constants.S_IFDIR);
  if (sent ? sent.toString() === digest : nothingToSend) return;
  const receipt = { path: RECEIPT, mode: constants.S_IFREG | 0o644, data: Buffer.from(digest) };
  await sandbox.replace(remoteDir, [...entries, receipt]);
}

/** The returned function does its work once, unless that fails. */
export function skillSender(params: FactoryParams, workdir: string, sandbox: Unmounted): () => Promise<void> {
  const folder = params.cfg.workspaceAccess === "rw" ? params.skillsWorkspaceDir : undefined;
  let sent: Promise<void> | undefined;
  return async () => {
    if (!folder) return;
    await (sent ??= send(folder, path.join(workdir, SENT_SKILLS), sandbox).catch((error: unknown) => {
      sent = undefined;
      throw error;
    }));
  };
}
