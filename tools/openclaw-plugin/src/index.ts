import { isDeepStrictEqual } from "node:util";
import { type Backend, registerSandboxBackend } from "openclaw/plugin-sdk/sandbox";

import { createHandle } from "./handle.ts";
import { Mount } from "./mount.ts";
import { describeScope, imageChoosesWorkdir, labelOf, placeOf, type PluginConfig, sandboxName } from "./scope.ts";

// `openclaw sandbox` finds a backend's plugin by this one name.
const ID = "hermitfs";

interface PluginApi {
  registrationMode: string;
  pluginConfig?: PluginConfig;
  logger: { info(message: string): void };
  lifecycle: {
    registerRuntimeLifecycle(hook: {
      id: string;
      cleanup(event: { reason: string; sessionKey?: string; runId?: string }): void;
    }): void;
  };
}

// With `reserveRuntimeId`, OpenClaw records a sandbox before it is made, keeps its first workspace,
// and lets only one process at a time into `factory` and `removeRuntime` for it.
function createBackend(config: PluginConfig, log: (message: string) => void): Backend {
  const mountOf = (name: string): Mount => new Mount(name, config.hermitfs ?? "hermitfs", log);
  return {
    reserveRuntimeId: sandboxName,
    resolveWorkdir(params) {
      const place = placeOf(params, config);
      const known = imageChoosesWorkdir(place, config) ? mountOf(sandboxName(params)).knownWorkdir() : undefined;
      return known ?? place.workdir;
    },
    async factory(params) {
      const mount = mountOf(params.runtimeId);
      const scope = describeScope(params, config);
      await mount.open(scope);
      const workdir = imageChoosesWorkdir(scope, config) ? await mount.workdir() : scope.workdir;
      return createHandle(ID, params, { ...scope, workdir }, mount);
    },
    manager: {
      async describeRuntime({ entry }) {
        const mount = mountOf(entry.containerName);
        const scope = await mount.storedScope();
        return {
          running: await mount.isLive(),
          actualConfigLabel: scope && labelOf(scope),
          configLabelMatch: isDeepStrictEqual(scope?.config, { ...config }),
        };
      },
      removeRuntime: ({ entry }) => mountOf(entry.containerName).remove(),
    },
  };
}

export default {
  id: ID,
  register(api: PluginApi): void {
    if (api.registrationMode !== "full") return;
    const log = (message: string): void => {
      api.logger.info(message);
    };
    const unregister = registerSandboxBackend(ID, createBackend(api.pluginConfig ?? {}, log));
    // The mounts stay, for the next Gateway to find.
    api.lifecycle.registerRuntimeLifecycle({
      id: "hermitfs-backend",
      cleanup({ reason, sessionKey, runId }) {
        const wholePlugin = sessionKey === undefined && runId === undefined;
        if (wholePlugin && (reason === "disable" || reason === "restart")) unregister();
      },
    });
  },
};
