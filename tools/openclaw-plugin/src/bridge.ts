// OpenClaw's file tools, on the mount. Its own shell bridge only maps their paths into the sandbox.
// Two places are read beside the mount, which may not show them: the agent's workspace and the sent skills.

import path from "node:path";
import type { BridgeContext, FileRequest, FsBridge, WriteRequest } from "openclaw/plugin-sdk/sandbox";

import { SENT_SKILLS } from "./skills.ts";
import { type Guard, isWithin, type Reader, type Workspace } from "./workspace.ts";

// OpenClaw queues the edits of one file by what this method returns.
const FILE_IDENTITY = Symbol.for("openclaw.sandboxFileIdentity");

export function createBridge(
  sandbox: BridgeContext,
  workspace: Workspace,
  agentDir: string,
  shell: Pick<FsBridge, "pathMappings" | "resolvePath">,
  unmounted: (root: string) => Reader,
): FsBridge {
  const inWorkspace = (folder: string): string => path.join(workspace.root, folder);
  const unseen = [inWorkspace(SENT_SKILLS), ...(isWithin(agentDir, workspace.root) ? [] : [agentDir])];
  const readOnly = [inWorkspace("skills"), inWorkspace(".agents/skills"), ...unseen];

  function target(request: FileRequest): string {
    request.signal?.throwIfAborted();
    return shell.resolvePath(request).containerPath;
  }

  function isMounted(request: FileRequest): boolean {
    const file = target(request);
    return !unseen.some((folder) => isWithin(folder, file));
  }

  function reader(request: FileRequest): Reader {
    if (isMounted(request)) return workspace;
    return unmounted(isWithin(workspace.root, target(request)) ? workspace.root : agentDir);
  }

  /** `withChildren` is for a change that takes along whatever lies below its target. */
  function guard(withChildren = false): Guard {
    return (file) => {
      const touches = (folder: string): boolean => isWithin(folder, file) || (withChildren && isWithin(file, folder));
      if (sandbox.workspaceAccess === "ro" || readOnly.some(touches)) {
        throw new Error(`Sandbox path is read-only: ${file}`);
      }
    };
  }

  function bytesOf({ data, encoding }: WriteRequest): Buffer {
    return typeof data === "string" ? Buffer.from(data, encoding) : data;
  }

  async function destination(request: FileRequest & { mkdir?: boolean }): Promise<string> {
    const file = target(request);
    if (request.mkdir !== false) await workspace.makeFolders(path.dirname(file), guard());
    return file;
  }

  const bridge: FsBridge = {
    get pathMappings() {
      return shell.pathMappings;
    },
    resolvePath: (request) => shell.resolvePath(request),
    stat: async (request) => reader(request).stat(target(request), request.signal),
    readDirectory: async (request) => reader(request).list(target(request), request.signal),
    readFile: async (request) => reader(request).read(target(request), request.maxBytes, request.signal),
    writeFile: async (request) => workspace.replace(await destination(request), bytesOf(request), guard()),
    createFileExclusive: async (request) => workspace.create(await destination(request), bytesOf(request), guard()),
    mkdirp: async (request) => workspace.makeFolders(target(request), guard()),
    remove: async (request) => {
      const { recursive = false, force = true } = request;
      await workspace.remove(target(request), { recursive, force }, guard(recursive));
    },
    async rename({ from, to, ...rest }) {
      const moved = await destination({ ...rest, filePath: to });
      await workspace.rename(target({ ...rest, filePath: from }), moved, guard(true));
    },
  };
  const identify = async (request: FileRequest): Promise<string> =>
    isMounted(request) ? workspace.identify(target(request)) : target(request);
  return Object.assign(bridge, { [FILE_IDENTITY]: identify });
}
