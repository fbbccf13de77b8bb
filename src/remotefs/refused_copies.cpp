#include "remotefs/refused_copies.h"

#include <fcntl.h>

#include <filesystem>
#include <set>

#include "base/io.h"
#include "tree/pinned_tree.h"

namespace hermitfs {
namespace {

// Bounds the memory that one takes. No change to so large a file is deferred.
constexpr uint64_t kLargestRefusedCopy = 16 << 20;

class RefusedCopier {
 public:
  RefusedCopier(Tree* sandbox, std::string folder)
      : sandbox_(sandbox), folder_(std::move(folder)) {}

  Status add(const msg::Deferred& change) {
    using Kind = msg::PathOp::Kind;
    const RelPath path = change.path();
    if (change.open) {
      TRY(start(path));
      return {};
    }
    if (change.file_op) {
      const msg::FileOp& request = *change.file_op;
      if (request.data.empty() && !request.change.size) return {};
      std::ignore = fetch(path, change.target);  // the new bytes are worth having even alone
      const auto copy = TRY(open_copy(path, 0));
      if (request.change.size) TRY(copy->change({.size = request.change.size}));
      return copy->write(request.offset, request.data);
    }
    const std::optional<RelPath> from = change.from();
    if (!from || change.path_op->kind == Kind::kInherit) return {};
    TRY(fetch(*from, change.source));
    if (!started_.contains(*from)) return {};
    TRY(start(path));
    TRY(copies_->unlink(path));
    if (change.path_op->kind == Kind::kLink) return copies_->link(*from, path);
    started_.erase(*from);
    return copies_->rename(*from, path, 0);
  }

 private:
  Result<std::unique_ptr<File>> open_copy(const RelPath& path, int flags) {
    TRY(make_folders(folder_ + "/" + path.parent().str()));
    if (!copies_) copies_ = TRY(PinnedTree::pin(folder_));
    started_.insert(path);
    return copies_->open(path, {O_WRONLY | O_CREAT | flags, S_IRUSR | S_IWUSR});
  }

  // An earlier copy of that name may have another name too.
  Result<std::unique_ptr<File>> start(const RelPath& path) {
    if (started_.contains(path)) std::ignore = copies_->unlink(path);
    return open_copy(path, O_TRUNC);
  }

  // Starts the copy with what the sandbox has, if that is still the file as it was written.
  Status fetch(const RelPath& path, const msg::Expected& expected) {
    if (started_.contains(path) || !expected.seen || expected.seen->type != S_IFREG) return {};
    const uint64_t size = expected.seen->stamp.size;
    if (sandbox_ == nullptr || size > kLargestRefusedCopy) return {};
    const auto original = sandbox_->open(path, {.flags = O_RDONLY});
    if (!original) return is_gone(original.code()) ? Status() : original.error();
    const std::string content = TRY((*original)->read(0, size + 1));
    if (content.size() != size) return {};
    return TRY(start(path))->write(0, content);
  }

  Tree* sandbox_;
  const std::string folder_;
  std::shared_ptr<PinnedTree> copies_;
  std::set<RelPath> started_;
};

}  // namespace

Status copy_refused(const std::vector<msg::Deferred>& changes, Tree* sandbox,
                    const std::string& folder) {
  if (::access(folder.c_str(), F_OK) == 0) return {};
  const std::string partial = folder + ".partial";
  std::error_code ignored;
  std::filesystem::remove_all(partial, ignored);
  RefusedCopier copier(sandbox, partial);
  Status first;
  for (const msg::Deferred& change : changes)
    if (Status added = copier.add(change); first) first = std::move(added);
  std::filesystem::rename(partial, folder, ignored);  // there is none if no change had bytes
  return first;
}

}  // namespace hermitfs
