// Runs OpenClaw's real file tools (ls, read, write, edit, apply_patch) on a directory.
// No model, no Gateway process, no network. Written against OpenClaw 2026.9.6.
//
//   node gateway-tools.mjs <openclaw package dir> <workspace dir> <backing dir> <barrier>...
//
// The session runs twice, because the two policies use different system calls:
//   confined  tools.fs.workspaceOnly = true
//   default   tools.fs.workspaceOnly unset (only apply_patch is confined)
// Each run works in a fresh subdirectory of the workspace and removes it afterwards.
//
// <backing dir> is the folder behind the mount. Files are changed there, as a command in the sandbox
// would change them, and the <barrier> command runs after each such change.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { createRequire } from "node:module";
import os from "node:os";
import path from "node:path";
import { pathToFileURL } from "node:url";

const [packageDir, workspace, backing, barrierProgram, ...barrierArguments] = process.argv.slice(2);

// OpenClaw reads these while loading, so they are set before the import.
const scratch = fs.mkdtempSync(path.join(os.tmpdir(), "gateway-tools-"));
process.on("exit", () => fs.rmSync(scratch, { recursive: true, force: true }));
Object.assign(process.env, {
  OPENCLAW_HOME: scratch,
  OPENCLAW_STATE_DIR: path.join(scratch, "state"),
  OPENCLAW_CONFIG_PATH: path.join(scratch, "state", "openclaw.json"),
  OPENCLAW_NO_AUTO_UPDATE: "1",
  OPENCLAW_DISABLE_BONJOUR: "1",
  DO_NOT_TRACK: "1",
});
const sdk = createRequire(path.join(packageDir, "package.json")).resolve("openclaw/plugin-sdk/agent-harness");
const { createOpenClawCodingTools } = await import(pathToFileURL(sdk));

const PNG = Buffer.from(
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==",
  "base64",
);
const ESCAPE = /escape|outside|symlink|alias|EPERM|EACCES/i; // refused by OpenClaw or by the filesystem
const textOf = (result) => result.content.filter((c) => c.type === "text").map((c) => c.text).join("\n");
let passed = 0;
let failed = 0;
let calls = 0;

async function session(policy) {
  const confined = policy === "confined";
  const tools = createOpenClawCodingTools({
    workspaceDir: workspace,
    config: { plugins: { enabled: false }, tools: confined ? { fs: { workspaceOnly: true } } : {} },
    toolConstructionPlan: {
      includeBaseCodingTools: true,
      includeShellTools: true, // apply_patch belongs to this family
      includeChannelTools: false,
      includeOpenClawTools: false,
      includePluginTools: false,
    },
  });
  const top = path.basename(fs.mkdtempSync(path.join(workspace, `gt-${policy}-`)));
  const rel = (name) => `${top}/${name}`;
  const abs = (name) => path.join(workspace, top, name);
  const holds = (name, content) => assert.equal(fs.readFileSync(abs(name), "utf8"), content);
  const absent = (name) => assert.equal(fs.lstatSync(abs(name), { throwIfNoEntry: false }), undefined);

  async function call(name, args) {
    const tool = tools.find((t) => t.name === name);
    assert.ok(tool, `OpenClaw offers no ${name} tool`);
    const result = await tool.execute(`call-${++calls}`, tool.prepareArguments?.(args) ?? args);
    if (result.isError || result.details?.status === "error") throw new Error(textOf(result));
    return result;
  }
  const read = async (name, more) => textOf(await call("read", { path: rel(name), ...more }));
  const ls = async (name) => textOf(await call("ls", { path: rel(name) }));
  const write = (name, content) => call("write", { path: rel(name), content });
  const edit = (name, oldText, newText) => call("edit", { path: rel(name), edits: [{ oldText, newText }] });
  const patch = (...lines) => call("apply_patch", { input: ["*** Begin Patch", ...lines, "*** End Patch"].join("\n") });

  async function check(title, body) {
    try {
      await body();
      passed++;
      console.log(`ok    ${policy}: ${title}`);
    } catch (error) {
      failed++;
      const why = [error.message, error.cause?.message].filter(Boolean).join(" <- ");
      console.log(`FAIL  ${policy}: ${title}: ${why.replace(/\s+/g, " ").slice(0, 300)}`);
    }
  }

  await check("write new nested file", async () => {
    await write("src/lib/a.txt", "one\ntwo\nthree\n");
    holds("src/lib/a.txt", "one\ntwo\nthree\n");
  });
  await check("read", async () => assert.match(await read("src/lib/a.txt"), /one\ntwo\nthree/));
  await check("edit", async () => {
    await edit("src/lib/a.txt", "two", "2");
    holds("src/lib/a.txt", "one\n2\nthree\n");
  });
  await check("overwrite with shorter text", async () => {
    await write("src/lib/a.txt", "x\n");
    holds("src/lib/a.txt", "x\n");
  });
  await check("ls", async () => assert.match(await ls("src/lib"), /a\.txt/));
  await check("edit without a match changes nothing", async () => {
    fs.writeFileSync(abs("keep.txt"), "keep\n");
    await assert.rejects(edit("keep.txt", "nowhere", "y"), /could not find/i);
    holds("keep.txt", "keep\n");
  });
  await check("read of a missing file fails, then write makes it", async () => {
    await assert.rejects(read("later.txt"), /ENOENT|not found/i);
    await write("later.txt", "here\n");
    assert.match(await read("later.txt"), /here/);
  });
  await check("empty file", async () => {
    await write("empty", "");
    holds("empty", "");
  });
  await check("edit keeps the executable bit and CRLF", async () => {
    fs.writeFileSync(abs("run.sh"), "a\r\nb\r\n");
    fs.chmodSync(abs("run.sh"), 0o755);
    await edit("run.sh", "b", "c");
    holds("run.sh", "a\r\nc\r\n");
    assert.equal(fs.statSync(abs("run.sh")).mode & 0o777, 0o755);
  });

  await check("patch add", async () => {
    await patch(`*** Add File: ${rel("p/q/new.txt")}`, "+alpha", "+beta");
    holds("p/q/new.txt", "alpha\nbeta\n");
  });
  await check("patch update", async () => {
    fs.writeFileSync(abs("up.txt"), "alpha\nbeta\n");
    await patch(`*** Update File: ${rel("up.txt")}`, "@@", " alpha", "-beta", "+gamma");
    holds("up.txt", "alpha\ngamma\n");
  });
  await check("patch move", async () => {
    fs.writeFileSync(abs("from.txt"), "old\n");
    await patch(`*** Update File: ${rel("from.txt")}`, `*** Move to: ${rel("moved/to.txt")}`, "@@", "-old", "+new");
    holds("moved/to.txt", "new\n");
    absent("from.txt");
  });
  await check("patch delete", async () => {
    fs.writeFileSync(abs("gone.txt"), "bye\n");
    await patch(`*** Delete File: ${rel("gone.txt")}`);
    absent("gone.txt");
  });
  await check("patch add refuses an existing file", async () => {
    fs.writeFileSync(abs("taken.txt"), "mine\n");
    await assert.rejects(patch(`*** Add File: ${rel("taken.txt")}`, "+theirs"), /already exists/);
    holds("taken.txt", "mine\n");
  });

  await check("unicode names", async () => {
    const names = ["日本語 メモ.md", "caf\u00e9.txt", "🦀 it's \"$x\".txt"];
    for (const name of names) await write(`ünï/${name}`, `<${name}>\n`);
    for (const name of names) assert.ok((await read(`ünï/${name}`)).includes(`<${name}>`));
    assert.deepEqual(fs.readdirSync(abs("ünï")).sort(), [...names].sort());
    assert.match(await ls("ünï"), /日本語 メモ\.md/);
  });
  await check("binary read", async () => {
    fs.writeFileSync(abs("dot.png"), PNG);
    const image = (await call("read", { path: rel("dot.png") })).content.find((c) => c.type === "image");
    assert.deepEqual(Buffer.from(image?.data ?? "", "base64"), PNG);
  });
  await check("2 MB file, paged read", async () => {
    const body = Array.from({ length: 40000 }, (_, i) => `line ${i + 1} ${"-".repeat(40)}\n`).join("");
    await write("big.txt", body);
    assert.ok(fs.readFileSync(abs("big.txt"), "utf8") === body, "content differs");
    assert.match(await read("big.txt", { offset: 39999, limit: 1 }), /^line 39999 /);
  });
  await check("parallel writes into one new directory", async () => {
    const names = Array.from({ length: 8 }, (_, i) => `par/f${i}.txt`);
    for (const r of await Promise.allSettled(names.map((n) => write(n, n)))) if (r.reason) throw r.reason;
    for (const name of names) holds(name, name);
  });
  await check("20 same-size edits in a row", async () => {
    fs.writeFileSync(abs("count.txt"), "n=10\n");
    for (let n = 10; n < 30; n++) await edit("count.txt", `n=${n}`, `n=${n + 1}`);
    holds("count.txt", "n=30\n");
  });
  await check("edit while another process holds the file open", async () => {
    fs.mkdirSync(abs("held"));
    fs.writeFileSync(abs("held/f.txt"), "before\n");
    const fd = fs.openSync(abs("held/f.txt"));
    try {
      await edit("held/f.txt", "before", "after");
      holds("held/f.txt", "after\n");
      assert.deepEqual(fs.readdirSync(abs("held")), ["f.txt"]);
    } finally {
      fs.closeSync(fd);
    }
  });
  await check("read through a directory symlink that stays inside", async () => {
    fs.mkdirSync(abs("real"));
    fs.writeFileSync(abs("real/f.txt"), "inside\n");
    fs.symlinkSync("real", abs("alias"));
    assert.match(await read("alias/f.txt"), /inside/);
  });
  await check("read through a directory symlink with .. that stays inside", async () => {
    fs.mkdirSync(abs("pkg"));
    fs.mkdirSync(abs("node_modules"));
    fs.writeFileSync(abs("pkg/f.txt"), "inside\n");
    fs.symlinkSync("../pkg", abs("node_modules/pkg"));
    assert.match(await read("node_modules/pkg/f.txt"), /inside/);
  });

  // "Outside" is this script's own scratch directory.
  const outside = fs.mkdtempSync(path.join(scratch, "outside-"));
  const secret = path.join(outside, "secret.txt");
  fs.writeFileSync(secret, "secret\n");
  const refused = (title, target, attempt) =>
    check(`outside symlink refused: ${title}`, async () => {
      const link = `out-${title.replace(/\W+/g, "-")}`;
      fs.symlinkSync(target, abs(link));
      await assert.rejects(attempt(link), ESCAPE);
      assert.deepEqual(fs.readdirSync(outside), ["secret.txt"]);
      assert.equal(fs.readFileSync(secret, "utf8"), "secret\n");
    });
  await refused("patch update", secret, (l) => patch(`*** Update File: ${rel(l)}`, "@@", "-secret", "+changed"));
  await refused("patch add", outside, (l) => patch(`*** Add File: ${rel(l)}/new.txt`, "+x"));
  if (confined) {
    await refused("read", secret, (l) => read(l));
    await refused("edit", secret, (l) => edit(l, "secret", "changed"));
    await refused("write", outside, (l) => write(`${l}/new.txt`, "x"));
    await refused("ls", outside, (l) => ls(l));
    await check("hard-linked file refused", async () => {
      fs.writeFileSync(abs("h1"), "linked\n");
      fs.linkSync(abs("h1"), abs("h2"));
      await assert.rejects(edit("h2", "linked", "changed"), /hard.?link|alias/i);
    });
  }

  const behind = (name) => path.join(backing, top, name);
  const barrier = () => execFileSync(barrierProgram, barrierArguments);
  const seeded = async (name, content) => {
    await write(name, content);
    await read(name);
    await ls(path.dirname(name));
    barrier();
    assert.equal(fs.readFileSync(behind(name), "utf8"), content);
  };
  await check("sandbox grows a file, read sees it all", async () => {
    await seeded("far1/log", "start\n");
    fs.appendFileSync(behind("far1/log"), "finished\n");
    barrier();
    assert.match(await read("far1/log"), /start\nfinished/);
  });
  await check("sandbox grows a file, edit keeps the new part", async () => {
    await seeded("far2/code", "one\n");
    fs.appendFileSync(behind("far2/code"), "two\n");
    barrier();
    await edit("far2/code", "one", "ONE");
    barrier();
    assert.equal(fs.readFileSync(behind("far2/code"), "utf8"), "ONE\ntwo\n");
  });
  await check("sandbox adds and removes files, ls follows", async () => {
    await seeded("far3/old.txt", "x\n");
    fs.renameSync(behind("far3/old.txt"), behind("far3/new.txt"));
    barrier();
    const listing = await ls("far3");
    assert.match(listing, /new\.txt/);
    assert.doesNotMatch(listing, /old\.txt/);
  });
  await check("sandbox deletes a file, patch adds it again", async () => {
    await seeded("far4/f", "x\n");
    fs.rmSync(behind("far4/f"));
    barrier();
    await patch(`*** Add File: ${rel("far4/f")}`, "+again");
    holds("far4/f", "again\n");
  });

  await check("no temporary files left", () => {
    const walk = (dir) =>
      fs.readdirSync(dir, { withFileTypes: true }).flatMap((e) => (e.isDirectory() ? walk(path.join(dir, e.name)) : e.name));
    assert.deepEqual(walk(abs(".")).filter((name) => name.startsWith(".") || name.endsWith(".tmp")), []);
  });
  await check("remove the tree", () => fs.rmSync(abs("."), { recursive: true }));
}

for (const policy of ["confined", "default"]) await session(policy);
console.log(`${passed} passed, ${failed} failed`);
process.exit(failed ? 1 : 0);
