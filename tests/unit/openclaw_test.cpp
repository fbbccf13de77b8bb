// The rules of openclaw://, on answers in the shape that OpenClaw 2026.9.6 gives. The end-to-end
// tests ask the real one.

#include "sandbox/openclaw.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/crypto.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/registry.h"

namespace hermitfs {
namespace {

using nlohmann::json;

class OpenClawSource : public testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::create_directory(root_);
    for (const char* name : {"XDG_STATE_HOME", "XDG_CACHE_HOME", "OPENCLAW_STATE_DIR"}) {
      if (const char* old = std::getenv(name)) saved_[name] = old;
      saved_.try_emplace(name);
      ::setenv(name, root_.c_str(), 1);
    }
    defaults() = {{"mode", "all"}, {"backend", "ssh"}, {"ssh", {{"target", "me@box:2222"}}}};
    answers_["config get agents"]["entries"] = {{"main", json::object()}, {"work", json::object()}};
    answers_["agents list"] = {{{"id", "main"}, {"workspace", root_ + "/main"}},
                               {{"id", "work"}, {"workspace", root_ + "/work"}}};
    answers_["sandbox list"]["containers"] = json::array();
  }

  void TearDown() override {
    for (const auto& [name, old] : saved_)
      old ? ::setenv(name.c_str(), old->c_str(), 1) : ::unsetenv(name.c_str());
    std::filesystem::remove_all(root_);
  }

  json& defaults() { return answers_["config get agents"]["defaults"]["sandbox"]; }
  json& overrides() { return answers_["config get agents"]["entries"]["work"]["sandbox"]; }

  std::string key_of(const std::string& owner, const std::string& agent = "main") const {
    return owner + ":workspace:" + sha256_hex(root_ + "/" + agent).substr(0, 32);
  }
  static std::string folder_of(const std::string& key) {
    return "workspace-" + sha256_hex(key).substr(0, 32);
  }

  void register_sandbox(json entry) {
    entry.emplace("sessionKey", key_of("agent:main"));
    entry.emplace("backendId", defaults()["backend"]);
    entry.emplace("lastUsedAtMs", 1);
    answers_["sandbox list"]["containers"].push_back(entry);
  }

  Result<Settings> try_resolve(const std::string& rest, Settings settings = {}) {
    TRY(apply_openclaw_source(settings, rest, [this](std::vector<std::string> words) {
      words.pop_back();
      const auto answer = answers_.find(fmt::format("{}", fmt::join(words, " ")));
      if (answer == answers_.end())
        return ProgramResult{1, R"({"error": {"message": "Config path is valid but unset: x."}})"};
      return ProgramResult{answer->second.contains("error"),
                           "[config] noise\n" + answer->second.dump(2)};
    }));
    TRY(resolve_settings(settings, ""));
    return settings;
  }

  Settings resolve(const std::string& rest, Settings flags = {}) {
    Result<Settings> settings = try_resolve(rest, std::move(flags));
    EXPECT_TRUE(settings) << settings.error().message;
    return settings ? *settings : Settings();
  }

  testing::AssertionResult refused(const std::string& rest, const std::string& naming,
                                   Settings flags = {}) {
    const Result<Settings> settings = try_resolve(rest, std::move(flags));
    if (settings) return testing::AssertionFailure() << "it gave " << settings->source();
    const std::string& message = settings.error().message;
    return testing::AssertionResult(message.find(naming) != message.npos) << message;
  }

  static void put_on_record(const Settings& settings) {
    SandboxRecord record = *new_record(settings);
    record.owned = true;
    ASSERT_TRUE(Registry::open()->store(record));
  }

  const std::string root_ =
      std::filesystem::canonical(testing::TempDir()) / ("openclaw-" + random_hex(8));
  std::map<std::string, json> answers_;
  std::map<std::string, std::optional<std::string>> saved_;
};

using Words = std::vector<std::string>;

// The values of those options, one after another.
Words values_of(const Settings& settings, const Words& names) {
  Words values;
  const std::vector<Option> options = options_of(*settings.backend);
  for (const std::string& name : names)
    for (const std::string& text :
         std::ranges::find(options, name, &Option::name)->read(settings).value)
      values.push_back(text);
  return values;
}

TEST_F(OpenClawSource, DefaultsToAPrivateWorkspaceForEachAgent) {
  const Settings settings = resolve("Main");
  const std::string folder = folder_of(key_of("agent:main"));
  EXPECT_EQ(settings.source(),
            "ssh://me@box:2222/tmp/openclaw-sandboxes/openclaw-ssh-" + folder + "/workspace");
  EXPECT_EQ(*settings.workspace, root_ + "/sandboxes/" + folder);
  EXPECT_EQ(*settings.agent_workspace, "");
  EXPECT_EQ(*settings.environment, Words{"LANG=C.UTF-8"});
  EXPECT_FALSE(*settings.read_only || *settings.attach_only);
  EXPECT_EQ(resolve("main/other").source(), settings.source());
  EXPECT_NE(resolve("work").source(), settings.source());
}

TEST_F(OpenClawSource, FollowsWorkspaceAccess) {
  defaults()["workspaceAccess"] = "rw";
  overrides()["workspaceAccess"] = "ro";
  EXPECT_EQ(*resolve("main").workspace, root_ + "/main");
  EXPECT_EQ(*resolve("main").agent_workspace, "");
  const Settings viewer = resolve("work");
  EXPECT_TRUE(*viewer.read_only);
  EXPECT_EQ(*viewer.workspace, root_ + "/sandboxes/" + folder_of(key_of("agent:work", "work")));
  EXPECT_EQ(*viewer.agent_workspace, root_ + "/work");
}

TEST_F(OpenClawSource, GivesEachSessionItsOwn) {
  defaults()["scope"] = "session";
  answers_["config get session"]["mainKey"] = "home";
  const auto is_of = [&](const std::string& rest, const std::string& session) {
    return resolve(rest).workspace->ends_with(folder_of(key_of(session)));
  };
  EXPECT_TRUE(is_of("main", "agent:main:home"));
  EXPECT_TRUE(is_of("main/Telegram:group:7", "agent:main:telegram:group:7"));
  EXPECT_TRUE(is_of("main/agent:main:a/b", "agent:main:a/b"));
  EXPECT_TRUE(refused("main/agent:work:x", "not one of agent main"));
}

TEST_F(OpenClawSource, OverridesKeyByKey) {
  defaults().merge_patch(
      R"({"docker": {"env": {"A": "1", "B": "1", "KEY": "__OPENCLAW_REDACTED__"}},
                             "prune": {"idleHours": 2, "maxAgeDays": 3}})"_json);
  overrides() = R"({"docker": {"env": {"B": "2"}}, "prune": {"maxAgeDays": 0},
                    "ssh": {"workspaceRoot": "/srv/boxes/"}})"_json;
  const Settings settings = resolve("work");
  EXPECT_EQ(*settings.environment, (Words{"A=1", "B=2"}));
  EXPECT_EQ(*settings.prune_idle, 2h);
  EXPECT_EQ(*settings.prune_age, 0h);
  EXPECT_TRUE(settings.source().starts_with("ssh://me@box:2222/srv/boxes/openclaw-ssh-"));
}

TEST_F(OpenClawSource, SharedScopeIgnoresOverridesAndKeepsItsFirstWorkspace) {
  defaults().merge_patch({{"scope", "shared"}, {"workspaceAccess", "rw"}});
  overrides() = R"({"ssh": {"target": "other"}, "docker": {"binds": ["/a:/b"]}})"_json;
  const Settings first = resolve("main");
  put_on_record(first);
  EXPECT_EQ(resolve("work").source(), first.source());
  EXPECT_EQ(*resolve("work").workspace, root_ + "/main");
}

TEST_F(OpenClawSource, RefusesByName) {
  const json plain = defaults();
  for (const auto& [change, naming] : std::map<std::string, std::string>{
           {R"({"mode": null})", "sandbox.mode is off"},
           {R"({"mode": "non-main"})", "openclaw://main/SESSION"},
           {R"({"backend": null})", "sandbox.backend is docker"},
           {R"({"backend": "hermitfs"})", "hermitfs list"},
           {R"({"docker": {"binds": ["/a:/b"]}})", "sandbox.docker.binds"},
           {R"({"browser": {"enabled": true}})", "sandbox.browser.enabled"},
           {R"({"ssh": {"target": null}})", "sandbox.ssh.target"},
           {R"({"ssh": {"target": "-oProxyCommand=x"}})", "sandbox.ssh.target"},
           {R"({"ssh": {"identityData": "__OPENCLAW_REDACTED__"}})", "-o IdentityFile="},
           {R"({"prune": {"idleHours": "soon"}})", "cannot make sense"}}) {
    (defaults() = plain).merge_patch(json::parse(change));
    EXPECT_TRUE(refused("main", naming)) << change;
  }
  EXPECT_TRUE(refused("", "name an agent"));
  EXPECT_TRUE(refused("nobody", "it has main, work"));
}

TEST_F(OpenClawSource, AnAgentCannotTakeBindsAway) {
  defaults()["docker"]["binds"] = {"/a:/b"};
  overrides()["docker"]["binds"] = json::array();
  EXPECT_TRUE(refused("work", "sandbox.docker.binds"));
}

TEST_F(OpenClawSource, ReachesTheHostAsOpenClawWouldButForFlags) {
  defaults()["ssh"].merge_patch(
      {{"identityData", "__OPENCLAW_REDACTED__"}, {"knownHostsFile", "/my hosts"}});
  Settings flags;
  ASSERT_TRUE(apply_backend_mount_option(flags, "IdentityFile=/key"));
  const Settings settings = resolve("main", flags);
  EXPECT_EQ(values_of(settings, {"ssh-config"}), Words{"none"});
  EXPECT_EQ(values_of(settings, {"ssh-option"}),
            (Words{"IdentityFile=/key", "BatchMode=yes", "StrictHostKeyChecking=yes",
                   "UpdateHostKeys=yes", "UserKnownHostsFile=\"/my hosts\""}));
}

TEST_F(OpenClawSource, TakesOpenShellsKeys) {
  defaults()["backend"] = "openshell";
  answers_["config get plugins.entries.openshell.config"] = R"({
      "command": "/bin/os", "from": "base", "gateway": "g", "gatewayEndpoint": "https://e",
      "workspace": "w", "policy": "/p", "providers": ["a", "b", "a"], "gpu": true,
      "autoProviders": false, "remoteWorkspaceDir": "/sandbox/w/", "timeoutSeconds": 1.5,
      "remoteAgentWorkspaceDir": "/sandbox/a"})"_json;
  Settings flags;
  ASSERT_TRUE(apply_option(flags, "from", "mine", "--from"));
  const Settings settings = resolve("main", flags);
  EXPECT_EQ(
      values_of(settings, {"command", "from", "gateway", "gateway-endpoint", "openshell-workspace",
                           "policy", "remote-dir", "remote-agent-dir"}),
      (Words{"/bin/os", "mine", "g", "https://e", "w", "/p", "/sandbox/w", "/sandbox/a"}));
  EXPECT_EQ(values_of(settings, {"providers"}), (Words{"a", "b"}));
  EXPECT_EQ(values_of(settings, {"gpu", "auto-providers", "timeout"}),
            (Words{"true", "false", "1s500ms"}));
  EXPECT_EQ(find_option("gateway")->read(settings).origin,
            "plugins.entries.openshell.config.gateway");
  EXPECT_EQ(*settings.mode, Mode::kMirror);
}

TEST_F(OpenClawSource, TakesCrabboxsKeys) {
  defaults()["backend"] = "crabbox";
  answers_["config get plugins.entries.crabbox.config.sandbox"] = R"({
      "binary": "/c", "provider": "daytona", "class": "tiny", "ttl": "2h", "idleTimeout": "5m"})"_json;
  EXPECT_EQ(values_of(resolve("main"), {"binary", "provider", "class", "ttl", "idle-timeout"}),
            (Words{"/c", "daytona", "tiny", "2h", "5m"}));
}

TEST_F(OpenClawSource, AttachesToTheScopesLatestSandboxInRemoteModeOnly) {
  defaults()["backend"] = "openshell";
  answers_["config get plugins.entries.openshell.config"]["mode"] = "mirror";
  register_sandbox({{"containerName", "oc-old"}});
  register_sandbox({{"containerName", "oc-new"}, {"lastUsedAtMs", 2}});
  register_sandbox({{"containerName", "other-backend"}, {"lastUsedAtMs", 3}, {"backendId", "ssh"}});
  register_sandbox(
      {{"containerName", "other-scope"}, {"lastUsedAtMs", 3}, {"sessionKey", "shared"}});
  const Settings settings = resolve("main");
  EXPECT_EQ(settings.source(), "openshell://oc-new");
  EXPECT_TRUE(*settings.attach_only && settings.workspace->empty());
  EXPECT_EQ(*settings.mode, Mode::kRemote);

  Settings flags;
  flags.workspace.set(root_, "--workspace");
  EXPECT_TRUE(refused("main", "leave out --workspace", flags));
  flags.mode.set(Mode::kMirror, "--mode");
  EXPECT_TRUE(refused("main", "remote mode only", flags));
}

TEST_F(OpenClawSource, UsesALeaseFromTheFolderThatClaimedIt) {
  defaults()["backend"] = "crabbox";
  register_sandbox({{"containerName", "cbx_0123456789ab"}, {"workspaceDir", "/first"}});
  EXPECT_EQ(resolve("main").source(), "crabbox://cbx_0123456789ab");
  EXPECT_EQ(values_of(resolve("main"), {"repository"}), Words{"/first"});
  answers_["sandbox list"]["containers"][0]["runtimeState"] = "pending";
  EXPECT_TRUE(refused("main", "is pending"));
}

TEST_F(OpenClawSource, MakesNothingWhenOpenClawCannotList) {
  answers_["sandbox list"] = {{"error", {{"message", "no route\x1b[2J"}}}};
  EXPECT_TRUE(refused("main", "`openclaw sandbox list` failed: no route\\x1b"));
}

TEST_F(OpenClawSource, GivesUpAFolderThatOpenClawAdopted) {
  const Settings ours = resolve("main");
  put_on_record(ours);
  register_sandbox({{"containerName", "openclaw-ssh-x"}});
  EXPECT_EQ(resolve("main").source(), ours.source());
  EXPECT_FALSE((*Registry::open()->find(ours.source()))->owned);
}

TEST_F(OpenClawSource, RefusesAScopeFileOfAnotherVersion) {
  std::ofstream(root_ + "/scope.json") << R"({"version": 2})";
  EXPECT_TRUE(refused(root_ + "/scope.json", "another version"));
}

}  // namespace
}  // namespace hermitfs
