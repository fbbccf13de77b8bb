#include "base/json.h"
#include "daemon/daemon.h"
#include "daemon/git_requests.h"

namespace hermitfs {
namespace {

constexpr int kStatusFormat = 1;

nlohmann::json describe_link(const LinkStatus& status, bool needs_login) {
  constexpr std::array kStates = {"up", "connecting", "resting", "down"};
  using Milliseconds = std::chrono::duration<double, std::milli>;
  return {
      {"state", kStates.at(static_cast<size_t>(status.state))},
      {"problem", status.problem},
      {"needs_login", needs_login},
      {"connections", status.connections},
      {"requests", status.requests},
      {"round_trips", status.round_trips},
      {"bytes_sent", status.bytes_sent},
      {"bytes_received", status.bytes_received},
      {"round_trip_ms", Milliseconds(status.round_trip_time).count()},
      {"waited_ms", Milliseconds(status.waited).count()},
  };
}

nlohmann::json describe_forwards(const Forwards& forwards) {
  nlohmann::json ports = nlohmann::json::array();
  for (const std::shared_ptr<ForwardedPort>& port : forwards.ports())
    ports.push_back({{"local_port", port->numbers().local},
                     {"sandbox_port", port->numbers().remote},
                     {"connections", port->connections()},
                     {"problem", port->problem()}});
  return ports;
}

nlohmann::json describe_expiry(std::optional<WallTime> expiry) {
  if (!expiry) return nullptr;
  return {{"at", format_time(*expiry)},
          {"seconds_left", std::max<int64_t>((*expiry - wall_time_now()).count(), 0)}};
}

nlohmann::json describe_seed_exclusions(const Sandbox& sandbox) {
  nlohmann::json paths = nlohmann::json::array();
  for (const LeftOut& left : load_seed_exclusions(sandbox.state_folder()))
    paths.push_back(
        {{"path", printable(left.path.str())},
         {"reason",
          left.reason() + (left.allow.empty() ? "" : "; `hermitfs push` then sends it")}});
  return paths;
}

}  // namespace

std::string Daemon::status_report() const {
  const std::optional<RootInfo> root = link_->welcome().root;
  nlohmann::json report = {
      {"format", kStatusFormat},
      {"version", HERMITFS_VERSION},
      {"mountpoint", printable(request_.mountpoint)},
      {"source", printable(settings().source())},
      {"backend", settings().backend->scheme},
      {"sandbox_id", sandbox_->id()},
      {"mode", name_of(*settings().mode)},
      {"read_only", *settings().read_only},
      {"trust_git", request_.trust_git},
      {"workspace", text_or_null(*settings().workspace)},
      {"remote_dir", text_or_null(root ? root->path : "")},
      {"pid", ::getpid()},
      {"log", printable(log_path())},
      {"commands", commands_->running()},
      {"forwards", describe_forwards(*forwards_)},
      {"git", describe_git(*git_)},
      {"link", describe_link(link_->status(), login_gate_->needs_login())},
      {"watch_problem", mount_->watch_problem()},
      {"expiry", describe_expiry(sandbox_->expiry())},
      {"not_seeded", describe_seed_exclusions(*sandbox_)},
      // Both modes have every key, and each fills in its own.
      {"git_refusals", nlohmann::json::array()},
      {"lost_writes", nlohmann::json::array()},
      {"write_behind", nullptr},
      {"damage", nlohmann::json::array()},
      {"history", nullptr},
      {"sync", nullptr},
  };
  mode_->add_status(report);
  return report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace hermitfs
