// Stands where a model would: it calls the Gateway's own tools for whoever posts to /driver with the
// Gateway's token. tests/rig/openclaw.py is the other end.

import { json } from "node:stream/consumers";
import { createOpenClawCodingTools } from "openclaw/plugin-sdk/agent-harness";
import { resolveSandboxContext } from "openclaw/plugin-sdk/agent-harness-runtime";

const turns = [];
let calls = 0;

// What the Gateway does before each turn of an agent.
async function begin(config, { agent, session, workspace }) {
  const sessionKey = `agent:${agent}:${session}`;
  const sandbox = await resolveSandboxContext({ config, sessionKey, workspaceDir: workspace });
  const tools = createOpenClawCodingTools({
    config,
    sandbox,
    sessionKey,
    workspaceDir: workspace,
    toolConstructionPlan: {
      includeBaseCodingTools: true,
      includeShellTools: true,
      includeChannelTools: false,
      includeOpenClawTools: false,
      includePluginTools: false,
    },
  });
  turns.push({ sandbox, tools });
  return {
    id: turns.length - 1,
    name: sandbox.runtimeId,
    workdir: sandbox.containerWorkdir,
    tools: tools.map((tool) => tool.name),
  };
}

async function callTool({ turn, tool: name, args, cancelAfterMs }) {
  const tool = turns[turn].tools.find((candidate) => candidate.name === name);
  const signal = cancelAfterMs ? AbortSignal.timeout(cancelAfterMs) : undefined;
  const result = await tool.execute(`call-${++calls}`, tool.prepareArguments?.(args) ?? args, signal);
  const text = result.content.map((part) => part.text ?? "").join("\n");
  if (result.isError || result.details?.status === "error") throw new Error(text);
  return { text, details: result.details };
}

// For what OpenClaw asks of a bridge outside its tools.
async function callBridge({ turn, method, args }) {
  const result = await turns[turn].sandbox.fsBridge[method](args);
  return { result: Buffer.isBuffer(result) ? result.toString() : result };
}

// The exec tool never asks a sandbox for a terminal, though the backend's interface can.
function execSpec({ turn, request }) {
  return turns[turn].sandbox.backend.buildExecSpec(request);
}

export default {
  id: "driver",
  register(api) {
    const actions = {
      begin: (request) => begin(api.runtime.config.current(), request),
      callTool,
      callBridge,
      execSpec,
    };
    api.registerHttpRoute({
      path: "/driver",
      auth: "gateway",
      async handler(request, response) {
        const body = await json(request);
        const answer = await actions[body.action](body).catch((error) => ({ error: error.message }));
        response.end(JSON.stringify(answer));
        return true;
      },
    });
  },
};
