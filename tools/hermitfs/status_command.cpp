#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "daemon/mount_client.h"
#include "forward_client.h"
#include "sandbox/settings.h"
#include "state_checks.h"
#include "wire/control_messages.h"

namespace hermitfs {
namespace {

using nlohmann::json;

void print_status_row(std::string_view label, const std::string& text) {
  fmt::print("{:<11} {}\n", label, text);
}

std::string text_at(const json& object, const char* key) {
  return object.at(key).get<std::string>();
}

void print_link(const json& link) {
  const std::string state = text_at(link, "state");
  if (state == "up")
    print_status_row(
        "Link", fmt::format("up, {:.1f} ms a round trip", link.at("round_trip_ms").get<double>()));
  else if (link.value("needs_login", false))
    print_status_row("Link",
                     "down, and needs a login: run the same `hermitfs mount` command again");
  else
    print_status_row("Link", state == "resting" ? "resting; the next use opens it" : state);
  if (const std::string problem = text_at(link, "problem"); !problem.empty())
    print_status_row("", "last problem: " + problem);
  print_status_row(
      "Traffic",
      fmt::format("{} sent, {} received, {} requests", format_size(link.at("bytes_sent")),
                  format_size(link.at("bytes_received")), link.at("requests").get<uint64_t>()));
}

void print_forwards(std::string_view label, const json& forwards) {
  for (const json& forward : forwards) {
    const PortPair numbers{forward.at("local_port"), forward.at("sandbox_port")};
    print_status_row(std::exchange(label, ""), fmt::format("{}, {} open", describe_forward(numbers),
                                                           forward.at("connections").dump()));
    if (const std::string problem = text_at(forward, "problem"); !problem.empty())
      print_status_row("", "last problem: " + problem);
  }
}

void print_paths(std::string_view label, const json& paths) {
  for (const json& entry : paths)
    print_status_row(std::exchange(label, ""),
                     text_at(entry, "path") + ": " + text_at(entry, "reason"));
}

void print_sync(const json& sync) {
  print_status_row("Sync", fmt::format("{} pending, {} steps to undo", sync.at("pending").dump(),
                                       sync.at("undo_steps").dump()));
  if (const std::string problem = text_at(sync, "problem"); !problem.empty())
    print_status_row("", "problem: " + problem);
  if (const Status watched = check_watches(sync); !watched)
    print_status_row("", watched.error().message);
  print_paths("Conflicts", sync.at("conflicts"));
  print_paths("Held", sync.at("held"));
  print_paths("Unreadable", sync.at("unreadable"));
  print_paths("Left out", sync.at("left_out"));
  print_paths("Left alone", sync.at("left_alone"));
}

void print_git(const json& git) {
  std::string waiting;
  for (const json& branch : git.at("waiting"))
    waiting += (waiting.empty() ? "" : ", ") + branch.get<std::string>();
  std::string_view label = "Git";
  if (!waiting.empty())
    print_status_row(
        std::exchange(label, ""),
        "commits on " + waiting + " have not come home; run `hermitfs pull --commits`");
  if (const std::string problem = text_at(git, "problem"); !problem.empty())
    print_status_row(label, "problem: " + problem);
  else if (waiting.empty())
    print_status_row(label, "no commits to bring home");
}

void print_history(const json& history) {
  print_status_row(
      "History",
      fmt::format("{} steps in {}; {} paths wait to be pulled", history.at("steps").dump(),
                  format_size(history.at("bytes")), history.at("to_pull").dump()));
  if (const std::string problem = text_at(history, "problem"); !problem.empty())
    print_status_row("", "problem: " + problem);
}

void print_write_behind(const json& behind) {
  std::string_view label = "Writes";
  const auto print_row = [&](const std::string& text) {
    print_status_row(std::exchange(label, ""), text);
  };
  if (behind.at("on") || behind.at("outstanding") != 0)
    print_row(
        fmt::format("write-behind, {} changes on their way", behind.at("outstanding").dump()));
  if (const std::string problem = text_at(behind, "problem"); !problem.empty())
    print_row("problem: " + problem);
  else if (behind.at("slow_burst") != 0)
    print_row(
        fmt::format("{} changes in a row each waited for the sandbox; mounting with "
                    "--write-behind would spare them that",
                    behind.at("slow_burst").dump()));
  if (behind.at("refused").empty()) return;
  print_paths("Refused", behind.at("refused"));
  if (!behind.at("copies").is_null())
    print_status_row("", "copies are in " + text_at(behind, "copies"));
  print_status_row("",
                   "all changes wait until `hermitfs sync` delivers these, or --discard-refused");
}

void print_status(const json& status) {
  print_status_row("Mountpoint", text_at(status, "mountpoint"));
  print_status_row("Source", text_at(status, "source"));
  print_status_row("Mode", text_at(status, "mode") + (status.at("read_only") ? ", read-only" : ""));
  if (!status.at("workspace").is_null()) print_status_row("Workspace", status.at("workspace"));
  if (!status.at("remote_dir").is_null()) print_status_row("Remote dir", status.at("remote_dir"));
  print_link(status.at("link"));
  if (const json& expiry = status.at("expiry"); !expiry.is_null()) {
    const std::chrono::seconds left(expiry.at("seconds_left").get<int64_t>());
    print_status_row("Expires",
                     fmt::format("{} ({} left)", text_at(expiry, "at"), format_duration(left)));
  }
  print_status_row("Commands", status.at("commands").dump() + " running");
  print_forwards("Forwards", status.value("forwards", json::array()));
  if (const json history = status.value("history", json()); !history.is_null())
    print_history(history);
  if (!status.at("sync").is_null()) print_sync(status.at("sync"));
  if (const json git = status.value("git", json()); !git.is_null()) print_git(git);
  if (const json behind = status.value("write_behind", json()); !behind.is_null())
    print_write_behind(behind);
  // A daemon of an earlier release reports neither.
  print_paths("Lost writes", status.value("lost_writes", json::array()));
  for (const json& text : status.value("damage", json::array())) print_status_row("Damage", text);
  if (const std::string problem = status.value("watch_problem", ""); !problem.empty())
    print_status_row("Watchers", "miss changes: " + problem);
  print_paths("Not seeded", status.at("not_seeded"));
  print_paths("Git refused", status.at("git_refusals"));
  print_status_row("Daemon", "pid " + status.at("pid").dump());
  print_status_row("Log", text_at(status, "log"));
}

class StatusCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.folder_operand(folder_);
    arguments.flag("--json", as_json_, "Print JSON");
  }

  Result<int> run() override {
    Console console;
    const std::string report = TRY(TRY(find_mount(folder_)).call(ctl::GetStatus{}, console));
    if (as_json_)
      fmt::print("{}\n", report);
    else
      print_status(json::parse(report));
    return 0;
  }

 private:
  std::string folder_;
  bool as_json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_status_command() { return std::make_unique<StatusCommand>(); }

}  // namespace hermitfs
