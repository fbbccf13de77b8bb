#include "agent/process_group.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <set>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/io.h"
#include "base/text.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

// Well within the time that `exec` gives a signal to arrive.
constexpr auto kTimeToStopGroup = 300ms;
constexpr auto kTimeToKillGroup = 2s;

struct TaskState {
  char letter = 0;     // as ps(1) shows it
  uint64_t start = 0;  // in ticks since the boot
};

std::string folder_of_process(pid_t pid) { return "/proc/" + std::to_string(pid); }

std::optional<TaskState> read_task_state(const std::string& folder) {
  const Result<std::string> line = read_file(folder + "/stat", 4096);
  if (!line) return std::nullopt;
  // The name before these fields may hold anything. The state is the 3rd, and the start the 22nd.
  std::string_view fields = *line;
  fields.remove_prefix(std::min(fields.size(), fields.rfind(')') + 2));
  if (fields.empty()) return std::nullopt;
  TaskState state{.letter = fields.front()};
  for (int field = 3; field < 22; ++field) fields.remove_prefix(fields.find(' ') + 1);
  state.start = leading_number(fields);
  return state;
}

std::optional<uint64_t> start_of_process(pid_t pid) {
  const std::optional<TaskState> state = read_task_state(folder_of_process(pid));
  return state ? std::optional(state->start) : std::nullopt;
}

// In ascending order.
std::vector<pid_t> list_tasks(const std::string& folder) {
  std::vector<pid_t> ids;
  for (const std::filesystem::path& path : list_folder(folder))
    if (const auto id = parse_number(path.filename().native()))
      ids.push_back(static_cast<pid_t>(*id));
  return ids;
}

bool has_running_thread(pid_t pid) {
  const std::string threads = folder_of_process(pid) + "/task/";
  return std::ranges::any_of(list_tasks(threads), [&](pid_t thread) {
    const std::optional<TaskState> state = read_task_state(threads + std::to_string(thread));
    return state && state->letter == 'R';
  });
}

// Passes each member to `halt` once, in batches, until /proc shows no new one. `halt` must leave
// them unable to fork. It uses getpgid(), since opening a file is slow on OpenShell.
void halt_members(pid_t group, Clock::time_point deadline,
                  const std::function<void(const std::vector<pid_t>&)>& halt) {
  std::set<pid_t> seen;
  for (bool again = true; again;) {
    std::vector<pid_t> members;
    bool one_vanished = false;  // it may have been a member, and have left a child
    std::vector<pid_t> processes = list_tasks("/proc");
    if (processes.empty()) processes = {group};  // a policy hides /proc: only the leader is known
    for (const pid_t pid : processes) {
      if (seen.contains(pid)) continue;
      const pid_t its_group = ::getpgid(pid);
      if (its_group == group) members.push_back(pid);
      one_vanished |= its_group < 0;
      if (its_group == group || its_group < 0) seen.insert(pid);
    }
    halt(members);
    again = (one_vanished || !members.empty()) && Clock::now() < deadline;
  }
}

void kill_members(pid_t group) {
  halt_members(group, Clock::now() + kTimeToKillGroup, [](const std::vector<pid_t>& members) {
    for (const pid_t pid : members) ::kill(pid, SIGKILL);
  });
}

// The members are stopped while they are signalled. Otherwise a child forked meanwhile would miss
// the signal, or one that a handler starts for cleaning up would get it.
void signal_members(pid_t group, int number) {
  const Clock::time_point deadline = Clock::now() + kTimeToStopGroup;
  std::vector<pid_t> found;
  std::vector<pid_t> stopped;  // by us; the others stay as they were
  halt_members(group, deadline, [&](const std::vector<pid_t>& members) {
    for (const pid_t pid : members) {
      found.push_back(pid);
      const std::optional<TaskState> state = read_task_state(folder_of_process(pid));
      if (state && state->letter != 'T' && ::kill(pid, SIGSTOP) == 0) stopped.push_back(pid);
    }
    // A fork that is under way still completes.
    for (const pid_t pid : members)
      while (Clock::now() < deadline && has_running_thread(pid)) std::this_thread::sleep_for(200us);
  });
  for (const pid_t pid : found)
    if (::getpgid(pid) == group) ::kill(pid, number);
  // The youngest first, so that a shell with job control does not find its child stopped.
  std::for_each(stopped.rbegin(), stopped.rend(), [](pid_t pid) { ::kill(pid, SIGCONT); });
}

}  // namespace

void signal_process_group(pid_t group, int number) {
  if (group < 2 || ::kill(-group, number) == 0 || errno == ESRCH) return;
  if (number == SIGKILL)
    kill_members(group);
  else
    signal_members(group, number);
}

bool has_live_member(pid_t group) {
  return std::ranges::any_of(list_tasks("/proc"), [group](pid_t pid) {
    if (::getpgid(pid) != group) return false;
    const std::optional<TaskState> state = read_task_state(folder_of_process(pid));
    return state && state->letter != 'Z';
  });
}

ForeignGroup::ForeignGroup(pid_t id) : id_(id), leader_start_(start_of_process(id)) {}

// The kernel gives no new process the number of a group that still has members.
void ForeignGroup::signal(int number) const {
  const std::optional<uint64_t> start = start_of_process(id_);
  if (!start || start == leader_start_) signal_process_group(id_, number);
}

}  // namespace hermitfs
