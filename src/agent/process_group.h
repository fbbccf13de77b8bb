#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

namespace hermitfs {

// As killpg(2). Where that is denied, as on OpenShell, each member is signalled by its own number,
// and none slips through by forking meanwhile. The caller sees to it that `group` is not reused.
void signal_process_group(pid_t group, int number);

// Whether a member has yet to exit, as far as /proc shows.
bool has_live_member(pid_t group);

// A group whose leader is not our child, so that its number may come to name another group.
class ForeignGroup {
 public:
  explicit ForeignGroup(pid_t id);

  // Does nothing once a later process has the leader's number.
  void signal(int number) const;

 private:
  pid_t id_;
  std::optional<uint64_t> leader_start_;
};

}  // namespace hermitfs
