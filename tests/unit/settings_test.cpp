#include "sandbox/settings.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backends/openshell/openshell.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/removal.h"
#include "sandbox/saved_work.h"
#include "transport/cli_output.h"

namespace hermitfs {
namespace {

using FlagList = std::vector<std::pair<std::string, std::string>>;

Result<Settings> settings_for(const std::string& source, const FlagList& flags = {}) {
  Settings settings;
  for (const auto& [name, text] : flags) TRY(apply_option(settings, name, text, "--" + name));
  TRY(resolve_settings(settings, source));
  return settings;
}

TEST(Settings, EachSourceHasOnePlainSpellingThatReadsBack) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"box:/srv/work/", "box:/srv/work"},
      {"me@box:/srv/./a/../work", "me@box:/srv/work"},
      {"ssh://me@box/srv/work", "me@box:/srv/work"},
      {"box:", "box:."},
      {"box:~", "box:."},
      {"box:~/work", "box:work"},
      {"ssh://box/~/work", "box:work"},
      {"ssh://box:022/~/work", "ssh://box:22/~/work"},
      {"ssh://box:22", "ssh://box:22/~/."},
      {"me@[::1]:/a:b", "me@[::1]:/a:b"},
      {"ssh://[fe80::1%eth0]:22/a", "ssh://[fe80::1%eth0]:22/a"},
      {"box:a[1]", "box:a[1]"},
      {"box:./~/a", "box:./~/a"},
      {"local://a.b_c", "local://a.b_c"},
      {"openshell://oc-1", "openshell://oc-1"},
      {"crabbox://Demo", "crabbox://Demo"},
  };
  for (const auto& [typed, plain] : cases) {
    const Result<Settings> settings = settings_for(typed);
    ASSERT_TRUE(settings) << typed << ": " << settings.error().message;
    EXPECT_EQ(settings->source(), plain);
    EXPECT_EQ(settings_for(plain)->source(), plain);
    EXPECT_EQ(recorded_settings(*new_record(*settings))->source(), plain);
  }
}

TEST(Settings, MistakesAreUsageErrorsThatNameTheCause) {
  const struct {
    std::string source;
    FlagList flags;
    std::string cause;
  } cases[] = {
      {"work", {}, "not a source"},
      {"./a:b", {}, "not a source"},
      {"docker://a", {}, "not a source"},
      {":/a", {}, "not [user@]host"},
      {"-v:/a", {}, "not [user@]host"},
      {"a b:/a", {}, "not [user@]host"},
      {"ssh://box:65536/a", {}, "not a port"},
      {"ssh://box:/a", {}, "not a port"},
      {"box:/a", {{"remote-dir", "/b"}}, "leave out --remote-dir"},
      {"box:/a", {{"gpu", "true"}}, "--gpu does not apply"},
      {"local://a", {{"attach-only", "true"}}, "--attach-only does not apply"},
      {"local://a", {{"port", "22"}}, "--port does not apply"},
      {"crabbox://a", {{"providers", "a"}}, "--providers does not apply"},
      {"local://..", {}, "not a sandbox's name"},
      {"local://a/b", {}, "not a sandbox's name"},
      {"local://a", {{"mode", "both"}}, "remote or mirror"},
      {"local://a", {{"mode", "mirror"}}, "give --workspace"},
      {"local://a", {{"remote-dir", "/tmp"}}, "under /sandbox"},
      {"openshell://a--b", {}, "OpenShell takes"},
      {"openshell://" + std::string(20, 'a'), {}, "OpenShell takes"},
      {"openshell://a", {{"remote-dir", "sandbox"}}, "absolute path"},
      {"openshell://a", {{"remote-agent-dir", "/agent/.."}}, "absolute path"},
      {"openshell://a", {{"timeout", "0"}}, "at least 1s"},
      {"openshell://a",
       {{"workspace", "/a"}, {"agent-workspace", "/b"}, {"remote-agent-dir", "/sandbox/b"}},
       "mirrored back"},
      {"crabbox://", {}, "not a sandbox's name"},
      {"crabbox://a", {{"ttl", "1d"}}, "ms, s, m or h"},
      {"crabbox://a", {{"attach-only", "true"}}, "lease's id"},
  };
  for (const auto& c : cases) {
    const Result<Settings> settings = settings_for(c.source, c.flags);
    ASSERT_EQ(settings.code(), EINVAL) << c.source << " " << c.cause;
    EXPECT_NE(settings.error().message.find(c.cause), std::string::npos)
        << settings.error().message;
  }
}

TEST(Settings, OpenShellFoldersLieUnderAManagedRoot) {
  const auto allowed = [](const char* flag, const char* folder, const char* own_workspace) {
    return !check_openshell_folders(*settings_for("openshell://a", {{flag, folder}}), own_workspace)
                .code();
  };
  EXPECT_TRUE(allowed("remote-dir", "/app/src", "/app"));
  EXPECT_TRUE(allowed("remote-dir", "/agent/a", "/app"));
  EXPECT_FALSE(allowed("remote-dir", "/app", "/sandbox"));
  EXPECT_FALSE(allowed("remote-dir", "/sandboxes", "/sandbox"));
  EXPECT_FALSE(allowed("remote-dir", "/etc", "/"));
  EXPECT_FALSE(allowed("remote-agent-dir", "/agent/../etc", "/app"));
}

TEST(Settings, OnlyOneOptionOfEachNameDeclaresItsFlag) {
  std::map<std::string, int> declared;
  for (const Option& option : common_options()) ++declared[option.name];
  for (const BackendDescriptor& backend : backend_descriptors())
    for (const Option& option : backend.options) declared[option.name] += !option.help.empty();
  for (const auto& [name, count] : declared) EXPECT_EQ(count, 1) << name;
}

TEST(Settings, AFlagOfTwoBackendsHasItsMeaningOnEach) {
  const auto recorded = [](const std::string& source, const std::string& name) {
    for (const RecordedOption& option :
         options_to_record(*settings_for(source, {{"provider", "p"}})))
      if (option.name == name) return option.texts;
    return std::vector<std::string>();
  };
  EXPECT_EQ(recorded("crabbox://a", "provider"), std::vector<std::string>{"p"});
  EXPECT_EQ(recorded("openshell://a", "providers"), std::vector<std::string>{"p"});
  EXPECT_TRUE(recorded("openshell://a", "provider").empty());
}

TEST(Settings, TheDefaultSandboxIsNamedAfterTheWholePath) {
  const std::string name = *settings_for("", {{"workspace", "/nowhere/.my project"}})->name;
  EXPECT_TRUE(name.starts_with("my_project-")) << name;
  EXPECT_EQ(*settings_for("", {{"workspace", "/nowhere//.my project/"}})->name, name);
  EXPECT_NE(*settings_for("", {{"workspace", "/elsewhere/.my project"}})->name, name);
}

TEST(Settings, DurationsReadBack) {
  for (const std::string text : {"0", "1ms", "1m30s", "7d", "1d2h3m4s5ms"})
    EXPECT_EQ(format_duration(*parse_duration(text)), text);
  for (const std::string text : {"", "5", "s", "-1s", "1.5h", "1 s", "99999d", "99999999999ms"})
    EXPECT_EQ(parse_duration(text).code(), EINVAL) << text;
}

TEST(Settings, MirrorModeNeverComesFromTheRecordAlone) {
  const FlagList mirror{{"mode", "mirror"}, {"workspace", "/a"}};
  const SandboxRecord record = *new_record(*settings_for("local://a", mirror));
  const auto conflict = [&](const FlagList& flags) {
    return merge_with_record(*settings_for("local://a", flags), record)->conflict;
  };
  EXPECT_EQ(conflict(mirror), "");
  EXPECT_NE(conflict({{"workspace", "/a"}}), "");
  EXPECT_NE(conflict({{"mode", "mirror"}, {"workspace", "/b"}}), "");
}

TEST(Settings, PruningWaitsForADayUnusedOrAWeekOfAge) {
  const auto is_due = [](std::chrono::hours age, std::chrono::hours idle) {
    const WallTime now = wall_time_now();
    SandboxRecord record;
    record.created_s = seconds_of(now - age);
    record.used_s = seconds_of(now - idle);
    return prune_reason(record, Settings(), now).has_value();
  };
  EXPECT_FALSE(is_due(167h, 23h));
  EXPECT_TRUE(is_due(30h, 25h));
  EXPECT_TRUE(is_due(169h, 0h));
}

TEST(Expiry, WorkIsSavedFiveMinutesBeforeOrAQuarterOfAShorterLife) {
  EXPECT_EQ(seconds_of(time_to_save({.created_s = 1000, .expires_s = 4600})), 4300);
  EXPECT_EQ(seconds_of(time_to_save({.created_s = 1000, .expires_s = 1400})), 1300);
}

TEST(CliOutput, AComplaintBecomesOneHarmlessLine) {
  EXPECT_EQ(one_line("Error:   × message: \"sandbox not\n  │ \x1b[1mfound\x1b[0m\"\n\n"),
            "message: \"sandbox not found\"");
  EXPECT_EQ(one_line("a\x1b]0;b\a"), "a\\x1b]0;b\\x07");
  EXPECT_LT(one_line(std::string(1 << 20, 'a')).size(), 4096U);
}

TEST(CliOutput, JsonIsFoundAmongWarnings) {
  EXPECT_EQ(text_in(json_in_output("{warning}\n{\n \"id\": \"a\"\n}\nmore"), "id"), "a");
  EXPECT_EQ(json_in_output("{\"log\": 1}\n[\n{}\n]\r\n[2] warning").dump(), "[{}]");
  for (const std::string output : {"", "\n", "[1]", "{", "{\"id\": 1}"})
    EXPECT_EQ(text_in(json_in_output(output), "id"), "") << output;
}

TEST(CliOutput, TimestampsKeepTheirZone) {
  EXPECT_EQ(parse_timestamp("1970-01-02T00:00:00Z"), 86400);
  EXPECT_EQ(parse_timestamp("1970-01-02T01:30:00.123456+01:30"), 86400);
  EXPECT_EQ(parse_timestamp("0001-01-01T00:00:00Z"), std::nullopt);
  EXPECT_EQ(parse_timestamp("soon"), std::nullopt);
}

}  // namespace
}  // namespace hermitfs
