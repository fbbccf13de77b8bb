// With workspaceAccess "rw", OpenClaw gathers an agent's skills beside its workspace, and tells the
// model to find them in the sandbox. They are sent only when they have changed.

import { createHash } from "node:crypto";
import fs from "node:fs/promises";
import path from "node:path";
import { buildRemoteCommand, type FactoryParams, type ShellSession } from "openclaw/plugin-sdk/sandbox";

import { unlessMissing } from "./errors.ts";

export const SENT_SKILLS = ".openclaw/sandbox-skills";

const RECEIPT = ".hermitfs-digest";

async function digestOf(folder: string): Promise<string | undefined> {
  const entries = (await unlessMissing(fs.readdir(folder, { recursive: true, withFileTypes: true }))) ?? [];
  const files = entries.filter((entry) => entry.isFile()).map((entry) => path.join(entry.parentPath, entry.name));
  if (files.length === 0) return undefined;
  const hash = createHash("sha256");
  for (const file of files.sort()) hash.update(`\0${file}\0`).update(await fs.readFile(file));
  return hash.digest("hex");
}

async function send(localDir: string, workdir: string, shell: ShellSession): Promise<void> {
  const remoteDir = path.join(workdir, SENT_SKILLS);
  const digest = (await digestOf(localDir)) ?? "";
  const run = (script: string): Promise<{ stdout: Buffer }> =>
    shell.runCommand({ remoteCommand: buildRemoteCommand(["/bin/sh", "-ec", script, "sh", remoteDir, digest]) });

  const { stdout } = await run(`[ "$(cat "$1/${RECEIPT}" 2>/dev/null)" = "$2" ] || { rm -rf "$1"; echo stale; }`);
  if (stdout.length === 0 || !digest) return;
  await shell.uploadDirectory({ localDir, remoteDir, remoteRootDir: workdir });
  await run(`echo "$2" >"$1/${RECEIPT}"`);
}

/** The returned function does its work once, unless that fails. */
export function skillSender(params: FactoryParams, workdir: string, shell: ShellSession): () => Promise<void> {
  const folder = params.cfg.workspaceAccess === "rw" ? params.skillsWorkspaceDir : undefined;
  let sent: Promise<void> | undefined;
  return async () => {
    if (!folder) return;
    await (sent ??= send(folder, workdir, shell).catch((error: unknown) => {
      sent = undefined;
      throw error;
    }));
  };
}
