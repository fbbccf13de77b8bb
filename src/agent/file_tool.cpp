#include "agent/file_tool.h"

#include <fcntl.h>

#include <cstdio>
#include <filesystem>

#include "agent/stage.h"
#include "base/blocks.h"
#include "base/io.h"
#include "base/text.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr size_t kLargestReplacement = 256 << 20;

Result<uint64_t> parse_count(std::string_view digits) {
  if (const std::optional<uint64_t> count = parse_number(digits)) return *count;
  return Error{EINVAL, "not a number: " + printable(digits.substr(0, 40))};
}

// Where `path` leads. The tree follows no link, so one that is planted after this leads nowhere.
Result<RelPath> follow_links(const PinnedTree& tree, const RelPath& path) {
  std::error_code failure;
  const std::string real = std::filesystem::canonical(tree.root_path() + "/" + path.str(), failure);
  if (failure) return os_error(printable(path.str()), failure.value());
  if (!folder_contains(tree.root_path(), real))
    return Error{EACCES, printable(path.str()) + " escapes " + printable(tree.root_path())};
  const size_t start = real.find_first_not_of('/', tree.root_path().size());
  return RelPath::parse(real.substr(std::min(start, real.size())));
}

Result<RelPath> follow_links_to_parent(const PinnedTree& tree, const RelPath& path) {
  if (path.is_root()) return path;
  return TRY(follow_links(tree, path.parent())).child(path.name());
}

// A link to a folder counts as that folder, since paths may lead through it.
Status print_stat(PinnedTree& tree, const RelPath& path) {
  const RelPath entry = TRY(follow_links_to_parent(tree, path));
  const Attr attr = TRY(tree.stat(entry));
  const Result<RelPath> real = follow_links(tree, path);
  const Result<Attr> target = real ? tree.stat(*real) : real.error();
  const std::string other = attr.is_file() ? "file " : "other ";
  const std::string type = target && target->is_folder() ? "directory " : other;
  return write_all(STDOUT_FILENO, type + std::to_string(attr.size) + " " +
                                      std::to_string(attr.mtime_ns / 1'000'000));
}

Status print_listing(PinnedTree& tree, const RelPath& path) {
  const RelPath folder = TRY(follow_links(tree, path));
  std::string text;
  for (const Entry& entry : TRY(tree.list(folder)))
    text.append(entry.attr.is_folder() ? "d" : "-").append(entry.name).push_back('\0');
  return write_all(STDOUT_FILENO, text);
}

Status print_content(PinnedTree& tree, const RelPath& path, uint64_t limit) {
  const RelPath entry = TRY(follow_links_to_parent(tree, path));
  if (TRY(tree.stat(entry)).is_symlink())
    return Error{ELOOP, printable(path.str()) + " is a symlink: use the file that it points to"};
  const std::unique_ptr<File> file = TRY(tree.open(entry, {.flags = O_RDONLY}));
  // Its other name could be outside the root.
  if (TRY(file->stat()).links > 1)
    return Error{EMLINK, "Hardlinked path is not allowed: " + printable(path.str())};
  return for_each_block(file->descriptor(), 0, limit,
                        [](std::string_view block) { return write_all(STDOUT_FILENO, block); });
}

// Takes `size` bytes from the front of `input`, and then `gap` more.
Result<std::string_view> take_bytes(std::string_view& input, size_t size, size_t gap = 0) {
  if (size > input.size()) return Error{EPROTO, "the input ends too early"};
  const std::string_view taken = input.substr(0, size);
  input.remove_prefix(size + gap);
  return taken;
}

Result<std::string_view> take_argument(std::string_view& input) {
  return take_bytes(input, input.find('\0'), 1);
}

Status make_entry(PinnedTree& tree, const RelPath& path, uint32_t mode, std::string_view data) {
  if (S_ISDIR(mode)) return tree.make(path, S_IFDIR | 0755);
  if (S_ISLNK(mode)) return tree.symlink(path, std::string(data));
  const UniqueFd file = TRY(tree.open_fd(path, O_WRONLY | O_CREAT | O_EXCL, mode & ACCESSPERMS));
  return write_all(file.get(), data);
}

Status unpack_entries(PinnedTree& tree, std::string_view input) {
  for (;;) {
    const RelPath path = TRY(RelPath::parse(std::string(TRY(take_argument(input)))));
    if (path.is_root()) return {};
    const uint64_t mode = TRY(parse_count(TRY(take_argument(input))));
    const uint64_t size = TRY(parse_count(TRY(take_argument(input))));
    const std::string_view data = TRY(take_bytes(input, size));
    TRY(make_entry(tree, path, mode, data));
  }
}

Status replace_folder(PinnedTree& tree, const RelPath& path) {
  if (path.is_root()) return Error{EINVAL, "the root cannot be replaced"};
  const std::string input = TRY(read_all(STDIN_FILENO, kLargestReplacement));
  TRY(make_folders(tree, path.parent(), 0755));
  const std::filesystem::path parent = tree.root_path() + "/" + path.parent().str();
  Stage::remove_abandoned(parent);
  const std::unique_ptr<Stage> fresh = TRY(Stage::make(parent));
  TRY(unpack_entries(*fresh->tree(), input));
  TRY(fresh->flush());

  // What was there goes into a second stage, and is removed with it.
  const std::unique_ptr<Stage> old = TRY(Stage::make(parent));
  const std::string bin = std::filesystem::path(old->tree()->root_path()).filename();
  const RelPath aside = TRY(TRY(path.parent().child(bin)).child("old"));
  if (Status moved = tree.rename(path, aside, 0); !moved && moved.code() != ENOENT) return moved;
  // If the name is taken again, a concurrent `replace` has just put its own folder there.
  TRY(fresh->publish_as(std::string(path.name()), 0755));
  return {};
}

Status dispatch_file_tool(std::span<char*> words) {
  const Error usage{EINVAL,
                    "usage: hermitfs-agent --files stat|list|read|replace ROOT PATH [BYTES]"};
  const std::string_view verb = words.empty() ? "" : words[0];
  if (words.size() != (verb == "read" ? 4U : 3U)) return usage;
  const std::shared_ptr<PinnedTree> tree = TRY(PinnedTree::pin(words[1]));
  const RelPath path = TRY(RelPath::parse(words[2]));
  if (verb == "stat") return print_stat(*tree, path);
  if (verb == "list") return print_listing(*tree, path);
  if (verb == "read") return print_content(*tree, path, TRY(parse_count(words[3])));
  if (verb == "replace") return replace_folder(*tree, path);
  return usage;
}

}  // namespace

int run_file_tool(std::span<char*> words) {
  const Status done = dispatch_file_tool(words);
  if (done) return 0;
  std::fprintf(stderr, "%s\n", done.error().message.c_str());
  return done.code() == ENOENT ? 2 : 1;
}

}  // namespace hermitfs
