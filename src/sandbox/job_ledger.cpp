#include "sandbox/job_ledger.h"

#include "base/atomic_file.h"
#include "base/codec.h"
#include "base/io.h"
#include "base/xdg.h"
#include "exec/jobs.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

struct LedgerEntry {
  uint32_t format = 1;
  std::vector<std::string> words;
  HERMITFS_FIELDS(format, words)
};

}  // namespace

// A file that a power cut has emptied still names its job.
Status JobLedger::add(JobId job, const std::vector<std::string>& words) const {
  TRY(make_private_folder(folder_));
  return write_atomically(path_of(job), encode(LedgerEntry{.words = words}), AtomicFile::kVolatile);
}

std::vector<JobId> JobLedger::jobs() const {
  std::vector<JobId> jobs;
  for (const std::filesystem::path& path : list_folder(folder_))
    if (const std::optional<JobId> job = parse_job_id(path.filename().native()))
      jobs.push_back(*job);
  return jobs;
}

std::optional<std::vector<std::string>> JobLedger::take(JobId job) const {
  const Result<std::string> bytes = read_file(path_of(job), kMaxMessageSize);
  if (::unlink(path_of(job).c_str()) != 0) return std::nullopt;
  return decode<LedgerEntry>(bytes.value_or("")).value_or({}).words;
}

}  // namespace hermitfs
