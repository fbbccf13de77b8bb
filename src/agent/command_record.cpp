#include "agent/command_record.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <filesystem>
#include <functional>
#include <set>

#include "base/atomic_file.h"
#include "base/codec.h"
#include "base/io.h"
#include "base/unix_socket.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr uint32_t kCommandRecordFormat = 1;
constexpr size_t kMaxCommandRecordSize = 64 << 10;

constexpr const char* kSocketExtension = ".socket";
constexpr const char* kRecordExtension = ".record";
constexpr const char* kOutputExtension = ".output";
constexpr std::array kCommandExtensions = {kOutputExtension, kRecordExtension, kSocketExtension};

constexpr size_t kMaxEndedRecords = 200;
constexpr uint64_t kMaxEndedBytes = 256 << 20;
constexpr std::chrono::seconds kMaxEndedAge = std::chrono::days(7);

// So that the list of all jobs fits one message.
constexpr size_t kMaxListedWords = 64;
constexpr size_t kMaxListedBytes = 1024;

void shorten_command(std::vector<std::string>& words) {
  size_t room = kMaxListedBytes;
  for (size_t i = 0; i < words.size(); ++i) {
    if (i == kMaxListedWords) room = 0;
    if (words[i].size() >= room) {
      words[i] = words[i].substr(0, room) + "...";
      words.resize(i + 1);
      return;
    }
    room -= words[i].size();
  }
}

}  // namespace

std::string command_records_folder(const std::string& state_folder) {
  return state_folder + "/commands";
}

std::vector<CommandRecord> CommandRecord::list(const std::string& folder, std::string_view prefix) {
  std::set<std::string> stems;
  for (std::filesystem::path& path : list_folder(folder))
    if (path.has_extension() && path.filename().native().starts_with(prefix))
      stems.insert(path.replace_extension());
  return {stems.begin(), stems.end()};
}

bool CommandRecord::exists() const {
  // In this order, since a supervisor writes the record before it removes the socket.
  return path_exists(stem_ + kSocketExtension) || path_exists(stem_ + kRecordExtension);
}

Result<UniqueFd> CommandRecord::listen() const {
  const std::string folder = stem_.substr(0, stem_.rfind('/'));
  if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) return os_error(folder);
  return listen_at(stem_ + kSocketExtension);
}

Result<UniqueFd> CommandRecord::connect() const {
  Result<UniqueFd> socket = connect_to(stem_ + kSocketExtension, SOCK_NONBLOCK);
  if (socket || (socket.code() != ECONNREFUSED && !has_vanished(socket.code()))) return socket;
  return os_error(stem_, ESRCH);
}

Status CommandRecord::append(Content content) const {
  content.format = kCommandRecordFormat;
  const std::string path = stem_ + kRecordExtension;
  const UniqueFd file =
      TRY(own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600), path));
  return write_all(file.get(), encode(content)).within(path);
}

Status CommandRecord::begin_job(JobInfo job, const FileId& root) const {
  shorten_command(job.command);
  job.started_ns = wall_clock_ns();
  return append({.job = std::move(job), .root = root});
}

Status CommandRecord::save_output(const OutputSpool& spool) const {
  if (spool.end() == 0) return {};
  return write_atomically(stem_ + kOutputExtension, spool.save(), AtomicFile::kVolatile);
}

Status CommandRecord::save_end(const msg::CommandEnded& end) const {
  return append({.end = end, .ended_ns = wall_clock_ns()});
}

CommandRecord::Content CommandRecord::load() const {
  const Result<std::string> bytes = read_file(stem_ + kRecordExtension, kMaxCommandRecordSize);
  const Content content = decode<Content>(bytes.value_or("")).value_or({});
  return content.format == kCommandRecordFormat ? content : Content();
}

OutputSpool CommandRecord::load_output() const {
  const Result<std::string> bytes = read_file(stem_ + kOutputExtension, 2 * OutputSpool::kLimit);
  Result<OutputSpool> spool = bytes ? OutputSpool::load(*bytes) : bytes.error();
  return spool && load().format != 0 ? std::move(*spool) : OutputSpool();
}

void CommandRecord::remove_socket() const { ::unlink((stem_ + kSocketExtension).c_str()); }

void CommandRecord::remove() const {
  for (const char* extension : kCommandExtensions) ::unlink((stem_ + extension).c_str());
}

void remove_old_command_records(const std::string& folder) {
  struct Ended {
    CommandRecord record;
    std::pair<int64_t, int64_t> written;  // seconds and nanoseconds
    uint64_t bytes = 0;
  };
  std::vector<Ended> all;
  for (CommandRecord& record : CommandRecord::list(folder, "")) {
    if (record.is_supervised()) continue;
    Ended ended{std::move(record)};
    for (const char* extension : kCommandExtensions) {
      struct stat file {};
      if (::lstat((ended.record.stem() + extension).c_str(), &file) != 0) continue;
      ended.written = std::max(ended.written, {file.st_mtim.tv_sec, file.st_mtim.tv_nsec});
      ended.bytes += file.st_size;
    }
    all.push_back(std::move(ended));
  }
  std::ranges::sort(all, std::greater(), &Ended::written);
  const int64_t cutoff = std::time(nullptr) - kMaxEndedAge.count();
  size_t count = 0;
  uint64_t bytes = 0;
  for (const Ended& ended : all) {
    bytes += ended.bytes;
    if (++count > kMaxEndedRecords || bytes > kMaxEndedBytes || ended.written.first < cutoff)
      ended.record.remove();
  }
}

}  // namespace hermitfs
