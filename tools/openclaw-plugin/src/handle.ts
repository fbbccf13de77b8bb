// A mounted sandbox as OpenClaw drives it. Every command goes through `hermitfs exec`.

import {
  type BackendHandle,
  buildRemoteCommand,
  buildRemoteWorkdirValidationCommand,
  createRemoteShellSandboxFsBridge,
  createRemoteShellSandboxSession,
  type ExecRequest,
  type ExecSpec,
  type FactoryParams,
  type ShellCommand,
  type ShellResult,
  shellEscape,
} from "openclaw/plugin-sdk/sandbox";

import { createBridge } from "./bridge.ts";
import type { Mount } from "./mount.ts";
import { labelOf, type Scope } from "./scope.ts";
import { skillSender } from "./skills.ts";
import { Unmounted } from "./unmounted.ts";
import { isWithin, Workspace } from "./workspace.ts";

// The model chooses a command's environment. Its values must stay out of every argv, and its names
// out of the local process, where LD_PRELOAD would run code on the host. So the whole of it travels
// in one variable of ours, as a script for the sandbox's shell.
const SETUP = "HERMITFS_EXEC_SETUP";
const LAUNCHER = `eval "unset ${SETUP}; $${SETUP}" && exec /bin/sh -c "$1"`;

function setupScript(workdir: string, env: Record<string, string>): string {
  const exports = Object.entries(env).map(([name, value]) => {
    if (!/^[A-Za-z_]\w*$/.test(name) || value.includes("\0")) {
      throw new Error(`The environment variable ${JSON.stringify(name)} needs a POSIX name and a value without NUL.`);
    }
    return `export ${name}=${shellEscape(value)}`;
  });
  return [`cd ${shellEscape(workdir)}`, ...exports].join(" && ");
}

export function createHandle(id: string, params: FactoryParams, scope: Scope, mount: Mount): BackendHandle {
  const { workdir, agentWorkdir } = scope;
  const workspace = new Workspace(mount.point, workdir, ready);
  const shell = createRemoteShellSandboxSession({
    buildCommand: ({ remoteCommand }) => ({ argv: execArgv([], remoteCommand), env: process.env }),
  });
  const sendSkills = skillSender(params, workdir, new Unmounted(mount, workdir, ready));

  async function ready(): Promise<void> {
    params.assertRuntimeCurrent();
    await mount.revive();
  }

  function execArgv(options: string[], ...script: string[]): string[] {
    return [mount.program, "exec", mount.point, ...options, "--", "/bin/sh", "-c", ...script];
  }

  async function readyForCommand(): Promise<void> {
    await ready();
    await sendSkills();
  }

  async function runShellCommand({ script, args = [], ...rest }: ShellCommand): Promise<ShellResult> {
    await readyForCommand();
    return shell.runCommand({ remoteCommand: buildRemoteCommand(["/bin/sh", "-c", script, id, ...args]), ...rest });
  }

  // The mount answers at no cost. Only the sandbox knows the folders that it does not show.
  async function validateWorkdir(folder: string): Promise<string | null> {
    if (await workspace.isFolder(folder)) return folder;
    const root = isWithin(agentWorkdir, folder) ? agentWorkdir : workdir;
    const script = buildRemoteWorkdirValidationCommand({ workdir: folder, root });
    return (await runShellCommand({ script, allowFailure: true })).code === 0 ? folder : null;
  }

  // OpenClaw makes the workspace the home, where tools would leave their caches and settings in the
  // user's project. So commands keep the sandbox's own, unless the user's config chose that one.
  function withOwnHome(env: Record<string, string>): Record<string, string> {
    const { HOME: home, ...rest } = env;
    return home === workdir && params.cfg.docker.env?.HOME !== home ? rest : env;
  }

  // A timeout or a cancel signals this process, and hermitfs passes that on to the command's group.
  async function buildExecSpec(request: ExecRequest): Promise<ExecSpec> {
    const setup = setupScript(request.workdir ?? workdir, withOwnHome(request.env));
    await readyForCommand();
    return {
      argv: execArgv([...(request.usePty ? ["--pty"] : []), "-e", SETUP], LAUNCHER, id, request.command),
      env: { ...process.env, [SETUP]: setup },
      stdinMode: "pipe-open",
      assertCurrent: params.assertRuntimeCurrent,
    };
  }

  return {
    id,
    runtimeId: params.runtimeId,
    runtimeLabel: params.runtimeId,
    workdir,
    env: params.cfg.docker.env,
    configLabel: labelOf(scope),
    configLabelKind: "Target",
    workdirValidation: "backend",
    workdirRoots: [workdir, agentWorkdir],
    validateWorkdir,
    buildExecSpec,
    runShellCommand,
    createFsBridge({ sandbox }) {
      const folders = { remoteWorkspaceDir: workdir, remoteAgentWorkspaceDir: agentWorkdir };
      const runtime = { ...folders, runRemoteShellScript: runShellCommand };
      const paths = createRemoteShellSandboxFsBridge({ sandbox, runtime });
      const unmounted = (root: string): Unmounted => new Unmounted(mount, root, readyForCommand);
      return createBridge(sandbox, workspace, agentWorkdir, paths, unmounted);
    },
  };
}
