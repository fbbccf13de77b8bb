// The part of OpenClaw 2026.9.6 that this plugin uses. OpenClaw ships no types for these modules.

declare module "openclaw/plugin-sdk/state-paths" {
  export function resolveStateDir(): string;
}

declare module "openclaw/plugin-sdk/sandbox" {
  export type WorkspaceAccess = "none" | "ro" | "rw";

  /** `agents.defaults.sandbox`, with the agent's overrides and the defaults filled in. */
  export interface SandboxConfig {
    scope: "session" | "agent" | "shared";
    workspaceAccess: WorkspaceAccess;
    docker: { env?: Record<string, string>; binds?: string[] };
    browser: { enabled: boolean };
    prune: { idleHours: number; maxAgeDays: number };
    ssh: { target?: string; workspaceRoot: string; [key: string]: string | boolean | undefined };
  }

  export interface ScopeParams {
    scopeKey: string;
    workspaceDir: string;
    agentWorkspaceDir: string;
    skillsWorkspaceDir?: string;
    cfg: SandboxConfig;
  }

  export interface FactoryParams extends ScopeParams {
    runtimeId: string;
    /** Throws once the sandbox has been recreated or pruned. */
    assertRuntimeCurrent: () => void;
  }

  export interface ShellCommand {
    script: string;
    args?: string[];
    stdin?: Buffer | string;
    allowFailure?: boolean;
    signal?: AbortSignal;
  }

  export interface ShellResult {
    stdout: Buffer;
    stderr: Buffer;
    code: number;
  }

  export interface ExecRequest {
    command: string;
    workdir?: string;
    env: Record<string, string>;
    usePty: boolean;
  }

  export interface ExecSpec {
    argv: string[];
    env: NodeJS.ProcessEnv;
    cwd?: string;
    stdinMode: "pipe-open" | "pipe-closed";
    assertCurrent?: () => void;
  }

  export interface FileRequest {
    filePath: string;
    cwd?: string;
    signal?: AbortSignal;
  }

  export interface WriteRequest extends FileRequest {
    data: Buffer | string;
    encoding?: BufferEncoding;
    mkdir?: boolean;
  }

  export interface FileStat {
    type: "file" | "directory" | "other";
    size: number;
    mtimeMs: number;
  }

  export interface FsBridge {
    readonly pathMappings: readonly { hostRoot: string; containerRoot: string }[];
    resolvePath(request: FileRequest): { relativePath: string; containerPath: string };
    stat(request: FileRequest): Promise<FileStat | null>;
    readDirectory(request: FileRequest): Promise<{ name: string; isDirectory: boolean }[]>;
    readFile(request: FileRequest & { maxBytes?: number }): Promise<Buffer>;
    writeFile(request: WriteRequest): Promise<void>;
    createFileExclusive(request: WriteRequest): Promise<"created" | "exists">;
    mkdirp(request: FileRequest): Promise<void>;
    remove(request: FileRequest & { recursive?: boolean; force?: boolean }): Promise<void>;
    rename(request: { from: string; to: string; cwd?: string; signal?: AbortSignal }): Promise<void>;
  }

  export interface BridgeContext {
    workspaceAccess: WorkspaceAccess;
  }

  export interface BackendHandle {
    id: string;
    runtimeId: string;
    runtimeLabel: string;
    workdir: string;
    env?: Record<string, string>;
    configLabel: string;
    configLabelKind: string;
    workdirValidation: "backend";
    workdirRoots: string[];
    validateWorkdir(workdir: string): Promise<string | null>;
    buildExecSpec(request: ExecRequest): Promise<ExecSpec>;
    runShellCommand(command: ShellCommand): Promise<ShellResult>;
    createFsBridge(params: { sandbox: BridgeContext }): FsBridge;
  }

  export interface RuntimeParams {
    entry: { containerName: string };
  }

  export interface RuntimeDescription {
    running: boolean;
    actualConfigLabel?: string;
    configLabelMatch: boolean;
  }

  export interface Backend {
    reserveRuntimeId(params: ScopeParams): string;
    resolveWorkdir(params: ScopeParams): string;
    factory(params: FactoryParams): Promise<BackendHandle>;
    manager: {
      describeRuntime(params: RuntimeParams): Promise<RuntimeDescription>;
      removeRuntime(params: RuntimeParams): Promise<void>;
    };
  }

  export interface ShellSession {
    runCommand(command: Omit<ShellCommand, "script" | "args"> & { remoteCommand: string }): Promise<ShellResult>;
  }

  export const SANDBOX_COMMAND_MAX_BUFFER_BYTES: number;

  /** Returns a function that takes the backend away again. */
  export function registerSandboxBackend(id: string, backend: Backend): () => void;
  export function shellEscape(text: string): string;
  export function buildRemoteCommand(argv: string[]): string;
  export function buildRemoteWorkdirValidationCommand(params: { workdir: string; root: string }): string;
  export function createRemoteShellSandboxSession(options: {
    buildCommand(command: { remoteCommand: string }): Pick<ExecSpec, "argv" | "env" | "cwd">;
  }): ShellSession;
  export function createRemoteShellSandboxFsBridge(params: {
    sandbox: BridgeContext;
    runtime: {
      remoteWorkspaceDir: string;
      remoteAgentWorkspaceDir: string;
      runRemoteShellScript(command: ShellCommand): Promise<ShellResult>;
    };
  }): FsBridge;
}
