#include "remotefs/change_journal.h"

#include <fcntl.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "base/atomic_file.h"
#include "base/crypto.h"
#include "base/damage.h"
#include "base/io.h"
#include "base/maps.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr uint32_t kJournalFormat = 1;
// An empty journal is cut back from this size on, and a busy one is rewritten from the next.
constexpr uint64_t kIdleJournalSize = 256 << 10;
constexpr uint64_t kBusyJournalSize = 32 << 20;
constexpr size_t kMaxJournalSize = 256 << 20;
// Each mount skips this many, since a power cut may have taken records that the agent has seen.
constexpr uint64_t kSerialsOfMount = uint64_t{1} << 36;

// Goes ahead of each record.
struct RecordFrame {
  uint32_t size = 0;
  uint32_t inverted_size = 0;  // tells a damaged size from a record that was cut off
  uint64_t checksum = 0;
};

std::string framed(const std::string& record) {
  const auto size = static_cast<uint32_t>(record.size());
  const RecordFrame frame{size, ~size, Digest::of(record).low};
  return std::string(reinterpret_cast<const char*>(&frame), sizeof frame) + record;
}

// Nothing at the end, or if the last record is cut off: its call never returned.
template <class T>
Result<std::optional<T>> take_framed(std::string_view& bytes) {
  const Error damaged{kDamaged, "a record is damaged"};
  RecordFrame frame;
  if (bytes.size() < sizeof frame || is_all_zeros(bytes)) return std::nullopt;
  std::memcpy(&frame, bytes.data(), sizeof frame);
  if (frame.size != ~frame.inverted_size) return damaged;
  const std::string_view record = bytes.substr(sizeof frame, frame.size);
  if (record.size() < frame.size) return std::nullopt;
  if (Digest::of(record).low != frame.checksum) return damaged;
  bytes.remove_prefix(sizeof frame + frame.size);
  Result<T> decoded = decode<T>(record);
  if (!decoded) return damaged;
  return std::move(*decoded);
}

}  // namespace

// A change, or the answer to an earlier one.
struct ChangeJournal::Record {
  std::optional<Entry> entry;
  uint64_t answered = 0;
  msg::DeferredOutcome outcome;
  HERMITFS_FIELDS(entry, answered, outcome)
};

ChangeJournal::ChangeJournal(const std::string& state_folder)
    : path_(state_folder + "/write-behind.journal") {}

Result<ChangeJournal> ChangeJournal::open(const std::string& state_folder, const FileId& root) {
  ChangeJournal journal(state_folder);
  const std::string lock = state_folder + "/write-behind.lock";
  journal.lock_ = TRY(
      open_locked(lock, O_RDWR | O_CREAT, [&] { return os_error(printable(lock), EWOULDBLOCK); }));

  const Status loaded = journal.load();
  if (loaded.code() == kDamaged) {
    const std::string aside = damaged_path(journal.path_);
    TRY(check_call(::link(journal.path_.c_str(), aside.c_str()), printable(aside)));
    journal.damage_ =
        "the write-behind journal was damaged, so the last changes of the previous mount may be "
        "missing in the sandbox; it is kept as " +
        printable(aside);
  } else if (!loaded) {
    return loaded.error();
  }

  Header& header = journal.header_;
  if (header.name.empty()) header = {kJournalFormat, random_hex(16), 0, root};
  header.last_serial += kSerialsOfMount;
  std::map<uint64_t, Entry> entries = journal.entries_;
  if (std::exchange(header.root, root) != root)
    for (auto& [serial, entry] : entries) entry.refusal = kRootReplaced;
  TRY(journal.replace(std::move(entries), true));
  return journal;
}

bool ChangeJournal::holds_changes(const std::string& state_folder) {
  ChangeJournal journal(state_folder);
  return !journal.load() || !journal.entries_.empty();
}

std::vector<msg::Deferred> ChangeJournal::changes() const {
  std::vector<msg::Deferred> all;
  all.reserve(entries_.size());
  for (const auto& [serial, entry] : entries_) all.push_back(entry.change);
  return all;
}

Status ChangeJournal::load() {
  const Result<std::string> content = read_file(path_, kMaxJournalSize);
  if (!content) return content.code() == ENOENT ? Status() : content.error();
  std::string_view rest = *content;
  const std::optional<Header> header = TRY(take_framed<Header>(rest));
  if (!header) return {};
  if (header->format != kJournalFormat)
    return Error{ENOTSUP, printable(path_) + " is from a later hermitfs; use that one"};
  header_ = *header;
  for (;;) {
    std::optional<Record> record = TRY(take_framed<Record>(rest));
    if (!record) return {};
    take(std::move(*record));
  }
}

void ChangeJournal::take(Record record) {
  if (record.entry) {
    const uint64_t serial = record.entry->change.serial;
    // Only the mount that acknowledged it has the file open, and that one does not send this copy.
    if (msg::Handle* handle = record.entry->change.handle()) handle->number = 0;
    header_.last_serial = std::max(header_.last_serial, serial);
    refused_ += record.entry->refusal != 0 ? 1 : 0;
    entries_.emplace(serial, std::move(*record.entry));
    return;
  }
  Entry* entry = find_ptr(entries_, record.answered);
  if (entry == nullptr || entry->refusal != 0) return;
  const msg::DeferredOutcome& outcome = record.outcome;
  if (outcome.refusal == 0) {
    entries_.erase(record.answered);
    made_[record.answered] = outcome.left.value_or(msg::Seen{});
    if (made_.size() > 2 * kMaxDeferred) made_.erase(made_.begin());
    return;
  }
  ++refused_;
  entry->refusal = outcome.refusal;
  resolve(entry->change);
  if (outcome.left) entry->change.target = {.seen = outcome.left};
}

// Spares a change the agent's memory of those that were made, which may be gone by the next try.
void ChangeJournal::resolve(msg::Deferred& change) const {
  std::erase_if(change.needs, [this](uint64_t serial) { return made_.contains(serial); });
  for (msg::Expected* expected : {&change.target, &change.source})
    if (const msg::Seen* left = find_ptr(made_, expected->left_by)) *expected = {.seen = *left};
}

Status ChangeJournal::append(const Record& record) {
  const std::string bytes = framed(encode(record));
  if (const Status stored = write_at(fd_.get(), size_, bytes); !stored) {
    std::ignore = ::ftruncate(fd_.get(), static_cast<off_t>(size_));
    return stored.error().within(printable(path_));
  }
  size_ += bytes.size();
  return {};
}

Status ChangeJournal::add(msg::Deferred& change) {
  if (size_ > kBusyJournalSize) TRY(compact(false));
  change.journal = header_.name;
  change.serial = header_.last_serial + 1;
  Record record{Entry{change}};
  TRY(append(record));
  take(std::move(record));
  return {};
}

void ChangeJournal::answer(uint64_t serial, const msg::DeferredOutcome& outcome) {
  const Record record{.answered = serial, .outcome = {outcome.refusal, outcome.left}};
  std::ignore = append(record);  // without it, the next mount gets the same answer from the agent
  take(record);
  if (entries_.empty() && size_ > kIdleJournalSize) std::ignore = compact(false);
}

Status ChangeJournal::renew_refused() {
  std::map<uint64_t, uint64_t> renewed;
  const auto renew = [&renewed](uint64_t& serial) {
    if (const uint64_t* now = find_ptr(renewed, serial)) serial = *now;
  };
  std::map<uint64_t, Entry> entries;
  for (const auto& [serial, entry] : entries_) {
    msg::Deferred change = entry.change;
    change.serial = renewed[serial] = ++header_.last_serial;
    for (uint64_t& needed : change.needs) renew(needed);
    renew(change.target.left_by);
    renew(change.source.left_by);
    entries[header_.last_serial].change = std::move(change);
  }
  return replace(std::move(entries), true);
}

Status ChangeJournal::discard_refused() { return replace({}, true); }

Status ChangeJournal::compact(bool durable) {
  if (!entries_.empty()) return replace(entries_, durable);
  TRY(check_call(::ftruncate(fd_.get(), static_cast<off_t>(header_size_)), printable(path_)));
  size_ = header_size_;
  return {};
}

Status ChangeJournal::replace(std::map<uint64_t, Entry> entries, bool durable) {
  std::string bytes = framed(encode(header_));
  const size_t header_size = bytes.size();
  size_t refused = 0;
  for (auto& [serial, entry] : entries) {
    resolve(entry.change);
    bytes += framed(encode(Record{entry}));
    refused += entry.refusal != 0 ? 1 : 0;
  }
  const std::unique_ptr<AtomicFile> file = TRY(AtomicFile::create(path_));
  UniqueFd fd = TRY(own_fd(::fcntl(file->fd(), F_DUPFD_CLOEXEC, 3), printable(path_)));
  TRY(write_all(fd.get(), bytes).within(printable(path_)));
  TRY(file->publish(durable ? AtomicFile::kDurable : AtomicFile::kVolatile));
  fd_ = std::move(fd);
  header_size_ = header_size;
  size_ = bytes.size();
  entries_ = std::move(entries);
  refused_ = refused;
  return {};
}

}  // namespace hermitfs
