// What hermitfs is told about one of OpenClaw's sandbox scopes. src/sandbox/openclaw_scope.cpp reads
// it and turns the keys into settings. Only the sandbox's folders are worked out here, because
// OpenClaw asks for them synchronously and before there is a sandbox.

import { createHash } from "node:crypto";
import path from "node:path";
import type { FactoryParams, SandboxConfig, ScopeParams } from "openclaw/plugin-sdk/sandbox";
import { resolveStateDir } from "openclaw/plugin-sdk/state-paths";

export type BackendName = "local" | "ssh" | "openshell" | "crabbox";

/** OpenClaw has checked it against openclaw.plugin.json. */
export interface PluginConfig {
  hermitfs?: string;
  backend?: BackendName;
  remoteWorkspaceDir?: string;
  remoteAgentWorkspaceDir?: string;
  [key: string]: unknown;
}

export interface Place {
  backend: BackendName;
  workdir: string;
  agentWorkdir: string;
}

export interface Scope extends Place {
  version: 1;
  name: string;
  workspaceDir: string;
  agentWorkspaceDir: string;
  sandbox: Pick<SandboxConfig, "scope" | "workspaceAccess" | "prune" | "ssh">;
  config: PluginConfig;
}

const KEYS_OF: [BackendName, string[]][] = [
  ["local", ["net"]],
  ["crabbox", ["binary", "provider", "class", "ttl", "idleTimeout"]],
  ["openshell", ["command", "from", "gateway", "gatewayEndpoint", "workspace", "policy", "providers", "gpu"]],
  ["openshell", ["autoProviders", "remoteWorkspaceDir", "remoteAgentWorkspaceDir", "timeoutSeconds"]],
];

function backendOf(cfg: SandboxConfig, config: PluginConfig): BackendName {
  const implied = KEYS_OF.flatMap(([owner, keys]) =>
    keys.filter((key) => key in config).map((key) => ({ owner, key })),
  );
  const backend = config.backend ?? implied[0]?.owner ?? (cfg.ssh.target ? "ssh" : "local");
  const stray = implied.find(({ owner }) => owner !== backend);
  if (stray) {
    throw new Error(`plugins.entries.hermitfs.config.${stray.key} is for ${stray.owner}, not ${backend}: remove it.`);
  }
  return backend;
}

/** Differs between profiles, whose scope keys may be equal, and fits OpenShell's 19 characters. */
export function sandboxName({ scopeKey }: ScopeParams): string {
  return `ocp-${createHash("sha256").update(`${resolveStateDir()}\0${scopeKey}`).digest("hex").slice(0, 15)}`;
}

export function placeOf(params: ScopeParams, config: PluginConfig): Place {
  const backend = backendOf(params.cfg, config);
  if (backend === "ssh" || backend === "crabbox") {
    const root = path.join(params.cfg.ssh.workspaceRoot, `openclaw-${sandboxName(params)}`);
    return { backend, workdir: `${root}/workspace`, agentWorkdir: `${root}/agent` };
  }
  // The slash at the end is dropped, and a relative path is left for hermitfs to refuse.
  const plain = (folder: string): string => path.join(folder, ".");
  return {
    backend,
    workdir: plain(config.remoteWorkspaceDir ?? "/sandbox"),
    agentWorkdir: plain(config.remoteAgentWorkspaceDir ?? "/agent"),
  };
}

/** If so, `workdir` is only a guess, and the mount knows the truth. */
export function imageChoosesWorkdir({ backend }: Place, config: PluginConfig): boolean {
  return backend === "openshell" && config.remoteWorkspaceDir === undefined;
}

export function describeScope(params: FactoryParams, config: PluginConfig): Scope {
  const { docker, browser, scope, workspaceAccess, prune, ssh } = params.cfg;
  if (docker.binds?.length) throw new Error("hermitfs cannot honour sandbox.docker.binds: remove that setting.");
  if (browser.enabled) throw new Error("hermitfs has no sandbox browser: turn sandbox.browser.enabled off.");
  return {
    version: 1,
    name: params.runtimeId,
    ...placeOf(params, config),
    workspaceDir: params.workspaceDir,
    agentWorkspaceDir: params.agentWorkspaceDir,
    sandbox: { scope, workspaceAccess, prune, ssh },
    config,
  };
}

/** Agents that share a sandbox may differ in workspace and access. It keeps the first one's. */
export function continuing(stored: Scope, wanted: Scope): Scope {
  if (wanted.sandbox.scope !== "shared") return wanted;
  const sandbox = { ...wanted.sandbox, workspaceAccess: stored.sandbox.workspaceAccess };
  return { ...wanted, workspaceDir: stored.workspaceDir, agentWorkspaceDir: stored.agentWorkspaceDir, sandbox };
}

export function labelOf({ backend, sandbox }: Scope): string {
  return backend === "ssh" ? `ssh ${sandbox.ssh.target ?? ""}` : backend;
}

/** What a sandbox cannot change without being recreated. */
export function identityOf(scope: Scope): string {
  return `${labelOf(scope)}, ${scope.workdir}, workspaceAccess ${scope.sandbox.workspaceAccess}`;
}
