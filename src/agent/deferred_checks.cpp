#include "agent/deferred_checks.h"

#include <fcntl.h>

#include <cstdio>

namespace hermitfs {
namespace {

using AlreadyMade = std::optional<msg::Seen>;

Error rival_change() { return {kRivalChange, "it was changed in the sandbox meanwhile"}; }

bool is_same_file(const Attr& now, const msg::Expected& expected) {
  if (!expected.seen || expected.seen->type != (now.mode & S_IFMT)) return false;
  return now.is_folder() || now.id == expected.seen->id;
}

bool is_unwritten(const Attr& now, const msg::Expected& expected) {
  if (!is_same_file(now, expected)) return false;
  const Stamp& stamp = expected.seen->stamp;
  return now.is_folder() || (now.size == stamp.size && now.mtime_ns == stamp.mtime_ns);
}

// For a file that is about to be lost. Only its ctime shows a write whose mtime was set back, but
// a new or removed link moves that too.
bool is_untouched(const Attr& now, const msg::Expected& expected) {
  return is_unwritten(now, expected) &&
         (now.links != expected.seen->links || now.ctime_ns == expected.seen->stamp.ctime_ns);
}

Result<std::optional<Attr>> stat_if_there(Tree& tree, const RelPath& path) {
  Result<Attr> attr = tree.stat(path);
  if (attr.code() == ENOENT) return std::nullopt;
  return TRY(std::move(attr));
}

Result<bool> have_same_content(Tree& tree, const RelPath& first, const RelPath& second) {
  const auto one = TRY(tree.open(first, {.flags = O_RDONLY}));
  const auto other = TRY(tree.open(second, {.flags = O_RDONLY}));
  for (uint64_t offset = 0;; offset += kPieceSize) {
    const std::string piece = TRY(one->read(offset, kPieceSize));
    const std::string counterpart = TRY(other->read(offset, kPieceSize));
    if (piece != counterpart || piece.empty()) return piece == counterpart;
  }
}

Result<AlreadyMade> check_open(const std::optional<Attr>& now, const msg::Expected& expected,
                               msg::Open& request, bool resumed) {
  if (!now) {
    request.flags |= O_EXCL;
    return std::nullopt;
  }
  if (is_untouched(*now, expected)) {
    request.handle.id = now->id;
    request.by_name = false;
    return std::nullopt;
  }
  if (resumed && now->is_file() && now->size == 0) return msg::Seen::of(*now);
  return rival_change();
}

Result<AlreadyMade> check_link_or_rename(Tree& tree, const std::optional<Attr>& now,
                                         msg::Deferred& change) {
  msg::PathOp& request = *change.path_op;
  const bool renames = request.kind == msg::PathOp::Kind::kRename;
  const RelPath from = request.from.value_or(request.path);
  const std::optional<Attr> source = TRY(stat_if_there(tree, from));
  if (now && is_unwritten(*now, change.source) && (!renames || !source)) return msg::Seen::of(*now);
  if (!source || !is_unwritten(*source, change.source))
    return Error{kSourceChanged, "its source has changed"};
  if (!now && renames) request.mode |= RENAME_NOREPLACE;
  if (!now || (renames && is_untouched(*now, change.target))) return std::nullopt;
  // Git links each object to its name, and both sides may well store the same one.
  if (!renames && have_same_content(tree, from, request.path).value_or(false))
    return msg::Seen::of(*source);
  return rival_change();
}

}  // namespace

Status resolve_expectations(const ChangeLedger& ledger, msg::Deferred& change) {
  const Error stopped{kNeedsRefused, "an earlier change was refused"};
  for (const uint64_t serial : change.needs)
    if (!ledger.left_by(serial)) return stopped;
  for (msg::Expected* expected : {&change.target, &change.source}) {
    if (expected->left_by == 0) continue;
    expected->seen = ledger.left_by(expected->left_by);
    if (!expected->seen) return stopped;
  }
  if (msg::Handle* handle = change.handle(); handle != nullptr && change.target.seen)
    handle->id = change.target.seen->id;
  return {};
}

Result<AlreadyMade> check_deferred(Tree& tree, msg::Deferred& change, bool resumed) {
  const std::optional<Attr> now = TRY(stat_if_there(tree, change.path()));
  const msg::Expected& expected = change.target;
  if (change.open) return check_open(now, expected, *change.open, resumed);
  if (!change.path_op) return Error{EPROTO, "a deferred change of no known kind"};
  switch (change.path_op->kind) {
    using enum msg::PathOp::Kind;
    case kMake:
      if (!now) return std::nullopt;
      if (now->is_folder()) return msg::Seen::of(*now);
      break;
    case kSymlink:
      if (!now) return std::nullopt;
      if (now->is_symlink() && now->target == change.path_op->target) return msg::Seen::of(*now);
      break;
    case kLink:
    case kRename:
      return check_link_or_rename(tree, now, change);
    case kUnlink:
    case kRmdir:
      if (!now) return expected.seen.value_or(msg::Seen{});
      if (now->is_folder() ? is_same_file(*now, expected) : is_untouched(*now, expected))
        return std::nullopt;
      break;
    case kChange:
    case kInherit:
      if (now && (resumed ? is_same_file(*now, expected) : is_unwritten(*now, expected)))
        return std::nullopt;
      break;
  }
  return rival_change();
}

Status check_deferred(File& file, const msg::Deferred& change, bool resumed) {
  const Attr now = TRY(file.stat());
  const bool expected =
      resumed ? is_same_file(now, change.target) : is_unwritten(now, change.target);
  return expected ? Status() : rival_change();
}

}  // namespace hermitfs
