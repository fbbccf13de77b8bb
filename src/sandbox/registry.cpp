#include "sandbox/registry.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "sandbox/registry_file.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

Result<std::string> registry_path() { return TRY(state_home()) + "/registry.db"; }

// SQLite's own locks cover neither the records' copies nor a file that is being set aside.
Result<UniqueFd> lock_registry(const std::string& registry) {
  const std::string path = registry + "-lock";
  UniqueFd lock = TRY(own_fd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), path));
  TRY(check_call(TEMP_FAILURE_RETRY(::flock(lock.get(), LOCK_EX)), path));
  return lock;
}

ino_t inode_at(const std::string& path) {
  struct stat file {};
  return ::stat(path.c_str(), &file) == 0 ? file.st_ino : 0;
}

std::string folder_of_sandbox(const SandboxRecord& record) { return "sandboxes/" + record.id; }

}  // namespace

WallTime wall_time_now() {
  return std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
}

std::string format_time(WallTime time) {
  return fmt::format("{:%FT%TZ}", fmt::gmtime(seconds_of(time)));
}

std::string_view name_of(SandboxRecord::State state) {
  constexpr std::array kNames{"pending", "ready", "removing", "removing-pending"};
  return kNames.at(static_cast<size_t>(state));
}

Result<std::string> SandboxRecord::state_folder() const {
  return state_home(folder_of_sandbox(*this));
}

Result<std::string> SandboxRecord::cache_folder() const {
  return cache_home(folder_of_sandbox(*this));
}

Result<std::string> SandboxRecord::state_path() const {
  return TRY(state_home_path()) + "/" + folder_of_sandbox(*this);
}

Result<std::string> SandboxRecord::manifest_path() const {
  return TRY(state_folder()) + "/seed-manifest";
}

template <class Work>
std::invoke_result_t<Work, Database&> Registry::use(Work work, const Notify& notify) {
  const UniqueFd lock = TRY(lock_registry(path_));
  if (!database_ || inode_at(path_) != inode_) {
    database_.reset();
    Result<Database> opened = open_registry_file(path_);
    if (opened.code() != kDamaged) database_.emplace(TRY(std::move(opened)));
    inode_ = inode_at(path_);
  }
  if (database_)
    if (auto outcome = work(*database_); outcome.code() != kDamaged) return outcome;

  database_.reset();
  const Notify log = [](const std::string& text) { spdlog::warn("{}", text); };
  Database& rebuilt = database_.emplace(TRY(rebuild_registry_file(path_, notify ? notify : log)));
  inode_ = inode_at(path_);
  return work(rebuilt);
}

Result<Registry> Registry::open(const Notify& notify) {
  Registry registry(TRY(registry_path()));
  TRY(registry.use([](Database&) { return Status(); }, notify));
  return registry;
}

Status Registry::check() {
  const std::string path = TRY(registry_path());
  const UniqueFd lock = TRY(lock_registry(path));
  const Result<Database> opened = open_registry_file(path);
  if (opened.code() == kDamaged) return Error{kDamaged, printable(path) + " is damaged"};
  return opened ? Status() : opened.error();
}

Result<std::optional<SandboxRecord>> Registry::find(const std::string& source) {
  return use([&](Database& database) { return read_record(database, source); });
}

Result<std::vector<SandboxRecord>> Registry::all() { return use(read_records); }

Result<std::vector<std::string>> Registry::unrecorded() { return use(describe_unrecorded); }

Status Registry::store(const SandboxRecord& record) {
  return use([&](Database& database) { return write_record(database, record); });
}

Status Registry::touch(const SandboxRecord& record) {
  return use([&](Database& database) {
    return database.run("UPDATE sandboxes SET used = ? WHERE source = ? AND id = ?",
                        {seconds_of(wall_time_now()), record.source, record.id});
  });
}

Status Registry::forget(const SandboxRecord& record) {
  TRY(remove_tree(TRY(cache_home_path()) + "/" + folder_of_sandbox(record)));
  TRY(remove_tree(TRY(record.state_path())));
  return use([&](Database& database) {
    return database.run("DELETE FROM sandboxes WHERE source = ? AND id = ?",
                        {record.source, record.id});
  });
}

Result<std::string> Registry::reserve_archive(const SandboxRecord& record) {
  std::string path = fmt::format("{}/{}.tar.zst", TRY(state_home("saved")), record.id);
  TRY(use([&](Database& database) { return write_archive(database, path, record.source); }));
  return path;
}

Result<std::vector<SavedWork>> Registry::saved_work() {
  std::vector<SavedWork> archives;
  const auto add = [&](const Database::Row& row) {
    const std::string path(row.bytes(1));
    if (struct stat file{}; ::stat(path.c_str(), &file) == 0)
      archives.push_back({std::string(row.bytes(0)), path, time_from_seconds(file.st_mtime)});
    return Status();
  };
  TRY(use([&](Database& database) {
    archives.clear();
    return database.query("SELECT source, path FROM archives", {}, add);
  }));
  std::ranges::stable_sort(archives, {}, &SavedWork::time);
  return archives;
}

}  // namespace hermitfs
