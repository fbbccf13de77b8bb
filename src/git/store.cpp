#include "git/store.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/atomic_file.h"
#include "base/codec.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/maps.h"
#include "base/text.h"

namespace hermitfs::git {
namespace {

constexpr size_t kMaxStoreFile = 256 << 20;
constexpr size_t kMaxSentTips = 256;
constexpr const char* kStoreStateFile = "hermitfs-state";
constexpr const char* kStorePairsFile = "hermitfs-pairs";

const Id& counterpart(const std::unordered_map<Id, Id>& ids, const Id& id) {
  const Id* found = find_ptr(ids, id);
  return found != nullptr ? *found : id;
}

}  // namespace

Tips Tips::checked(const GitRefs& refs) {
  Tips tips;
  if (refs.branch.starts_with(kBranchPrefix) && is_ref_name(refs.branch)) tips.branch = refs.branch;
  for (const auto& [name, id] : refs.refs)
    if (is_id(id) && is_ref_name(name) && (name == "HEAD" || GitRef::is_kept(name)))
      tips.ids[name] = id;
  // HEAD is its branch, whatever the sandbox says.
  if (!tips.branch.empty()) tips.ids.erase("HEAD");
  if (const Id head = tips.id_of(tips.branch); !head.empty()) tips.ids["HEAD"] = head;
  return tips;
}

Id Tips::id_of(const std::string& ref) const {
  const auto found = ids.find(ref);
  return found == ids.end() ? Id() : found->second;
}

Ids Tips::all_ids() const {
  std::set<Id> unique;
  for (const auto& [name, id] : ids) unique.insert(id);
  return {unique.begin(), unique.end()};
}

std::string Tips::packed_refs() const {
  std::string text;
  for (const auto& [name, id] : ids)
    if (name != "HEAD") text += fmt::format("{} {}\n", id, name);
  return text;
}

std::string Tips::head_file() const {
  if (branch.empty() && ids.contains("HEAD")) return id_of("HEAD") + '\n';
  return fmt::format("ref: {}\n", branch.empty() ? "refs/heads/main" : branch);
}

Result<Store> Store::open(const std::string& path) {
  TRY(make_folders(path));
  Store store(path);
  store.lock_ =
      TRY(open_locked(path, O_RDONLY | O_DIRECTORY, [] { return InterruptScope::check(); }));
  TRY(store.load());
  return store;
}

Result<Store> Store::peek(const std::string& path) {
  Store store(path);
  TRY(store.load());
  return store;
}

Result<std::string> Store::read(const std::string& name) const {
  Result<std::string> text = read_file(path() + '/' + name, kMaxStoreFile);
  return text.code() == ENOENT ? std::string() : std::move(text);
}

Status Store::load() {
  for (const char* name : {kStoreStateFile, kStorePairsFile, "shallow", "packed-refs", "HEAD"})
    on_disk_[name] = TRY(read(name));
  if (const std::string& bytes = on_disk_[kStoreStateFile]; !bytes.empty()) {
    Result<State> stored = decode<State>(bytes);
    if (!stored || stored->format != State::kFormat)
      return Error{EINVAL, printable(path()) + " is damaged, or from a later hermitfs"};
    state = std::move(*stored);
  }
  for (const std::string& line : split_records(on_disk_[kStorePairsFile]))
    pair(line.substr(0, line.find(' ')), line.substr(line.find(' ') + 1));
  for (Id& id : split_records(on_disk_["shallow"])) shallow.insert(std::move(id));

  GitRefs refs;
  for (const std::string& line : split_records(on_disk_["packed-refs"]))
    refs.refs.push_back(GitRef::parse(line));
  for (const std::string& line : split_records(on_disk_["HEAD"])) {
    if (is_id(line)) refs.refs.push_back({"HEAD", line});
    refs.branch = line.substr(line.find(' ') + 1);
  }
  tips = Tips::checked(refs);
  return {};
}

Status Store::write(const std::string& name, const std::string& text) {
  if (on_disk_[name] == text) return {};
  const std::string file = path() + '/' + name;
  // To git, even an empty `shallow` makes the repository shallow.
  TRY(text.empty() ? check_call(::unlink(file.c_str()), printable(file))
                   : write_atomically(file, text, AtomicFile::kDurable));
  on_disk_[name] = text;
  return {};
}

// Refs come after what they depend on, so that a crash leaves a whole repository.
Status Store::save() {
  TRY(write(kStorePairsFile, pairs_));
  TRY(write("shallow", join_records(shallow)));
  TRY(write("packed-refs", tips.packed_refs()));
  TRY(write("HEAD", tips.head_file()));
  return write(kStoreStateFile, encode(state));
}

Status Store::initialize(const std::string& object_format) const {
  if (path_exists(path() + "/config")) return {};
  for (const char* folder : {"/objects/pack", "/refs"}) TRY(make_folders(path() + folder));
  TRY(write_atomically(path() + "/HEAD", tips.head_file(), AtomicFile::kVolatile));
  return write_atomically(path() + "/config",
                          base_config(object_format, false) + "[core]\n\tbare = true\n",
                          AtomicFile::kDurable);
}

Result<UniqueFd> Store::temporary_file() const { return nameless_file(path()); }

const Id& Store::to_host(const Id& id) const { return counterpart(host_ids_, id); }
const Id& Store::to_sandbox(const Id& id) const { return counterpart(sandbox_ids_, id); }

void Store::pair(const Id& host, const Id& sandbox) {
  if (to_host(sandbox) == host && to_sandbox(host) == sandbox) return;
  host_ids_[sandbox] = host;
  sandbox_ids_[host] = sandbox;
  pairs_ += fmt::format("{} {}\n", host, sandbox);
}

void Store::note_sent(const Id& tip) {
  if (std::ranges::find(state.sent, tip) != state.sent.end()) return;
  if (state.sent.size() >= kMaxSentTips) state.sent.erase(state.sent.begin() + 1);
  state.sent.push_back(tip);
}

std::string base_config(const std::string& object_format, bool partial) {
  std::string extensions;
  if (object_format != "sha1") extensions += fmt::format("\tobjectFormat = {}\n", object_format);
  if (partial) extensions += fmt::format("\tpartialClone = {}\n", kPromisorName);
  return fmt::format("[core]\n\trepositoryformatversion = {}\n\tfilemode = true\n{}{}",
                     extensions.empty() ? 0 : 1, extensions.empty() ? "" : "[extensions]\n",
                     extensions);
}

}  // namespace hermitfs::git
