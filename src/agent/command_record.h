#pragma once

// What the sandbox's disk knows of commands, in a private folder beside the agent. A command has up
// to three files:
//
//   NAME.socket   Its supervisor listens here. One that is dead still shows that it was started.
//   NAME.record   What a job is, and how a job or a command that lost its host ended.
//   NAME.output   The spool, as it was last saved.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "agent/output_spool.h"
#include "base/unique_fd.h"
#include "wire/command_messages.h"

namespace hermitfs {

// Every job's NAME starts with this.
inline constexpr std::string_view kJobRecordPrefix = "job-";

// The folder of the records, in the agent's state folder.
std::string command_records_folder(const std::string& state_folder);

class CommandRecord {
 public:
  // Two of these in a row decode as one that has the members of both. So the end is appended, which
  // as a rule needs no new block of a full disk.
  struct Content {
    uint32_t format = 0;  // of both files
    std::optional<JobInfo> job;
    std::optional<FileId> root;  // the workspace that the job was started in
    std::optional<msg::CommandEnded> end;
    int64_t ended_ns = 0;
    HERMITFS_FIELDS(format, job, root, end, ended_ns)
  };

  // `stem` is the folder and NAME.
  explicit CommandRecord(std::string stem) : stem_(std::move(stem)) {}
  // Those in `folder` whose NAME starts with `prefix`.
  static std::vector<CommandRecord> list(const std::string& folder, std::string_view prefix);

  const std::string& stem() const { return stem_; }
  bool exists() const;

  Result<UniqueFd> listen() const;
  // A connection to the supervisor; ESRCH if there is none.
  Result<UniqueFd> connect() const;
  bool is_supervised() const { return connect().code() != ESRCH; }

  Status begin_job(JobInfo job, const FileId& root) const;
  Status save_output(const OutputSpool& spool) const;
  Status save_end(const msg::CommandEnded& end) const;
  // Both are empty if the file is missing or damaged, or a later release wrote it.
  Content load() const;
  OutputSpool load_output() const;

  void remove_socket() const;
  void remove() const;

 private:
  Status append(Content content) const;

  std::string stem_;
};

// Keeps the records of what has ended within the limits that docs/reference.md states.
void remove_old_command_records(const std::string& folder);

}  // namespace hermitfs
