#include "history/patch.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "history/git_library.h"

namespace hermitfs::history {
namespace {

// Both versions of a file are in memory at once.
constexpr uint64_t kLargestText = 64 << 20;
constexpr uint64_t kLargestBinary = 512 << 20;
// Past these, only renames without an edit are found.
constexpr uint64_t kLargestEditedRename = 1 << 20;
constexpr size_t kMaxRenamePairs = 250'000;
constexpr int kMinSimilarity = 50;
constexpr size_t kIdLength = 40;
constexpr size_t kShortIdLength = 7;
constexpr size_t kLongestBar = 40;

struct FilePair {
  RelPath old_path;
  RelPath path;
  Node before;
  Node after;
  int similarity = 0;  // of a rename

  bool changes_type() const {
    return !before.absent() && !after.absent() && before.kind != after.kind;
  }
};

const char* git_mode(const Node& node) {
  return node.is_symlink() ? "120000" : (node.mode & S_IXUSR) != 0 ? "100755" : "100644";
}

// As git does by default: in quotes, with C's escapes, if it holds any but plain ASCII.
std::string git_quoted(const std::string& name) {
  constexpr std::string_view kNamed = "\a\b\t\n\v\f\r\"\\";
  constexpr std::string_view kLetters = "abtnvfr\"\\";
  std::string text;
  for (const char byte : name) {
    if (const size_t named = kNamed.find(byte); named != kNamed.npos)
      text += {'\\', kLetters[named]};
    else if (const auto code = static_cast<unsigned char>(byte); code < ' ' || code > '~')
      text += fmt::format("\\{:03o}", code);
    else
      text += byte;
  }
  return text.size() == name.size() ? name : '"' + text + '"';
}

class PatchWriter {
 public:
  explicit PatchWriter(const PatchOptions& options) : options_(options) {}

  Status run(std::vector<FileChange> changes) {
    for (FileChange& change : changes) {
      for (Node* node : {&change.before, &change.after})
        if (!node->has_content()) *node = {};
      if (!change.before.same_content(change.after) ||
          git_mode(change.before) != std::string_view(git_mode(change.after)))
        pairs_.push_back({change.path, change.path, change.before, change.after});
    }
    find_exact_renames();
    TRY(find_edited_renames());
    std::ranges::sort(pairs_, {}, [](const FilePair& pair) { return pair.path.str(); });

    if (options_.style == PatchOptions::Style::kStat) return write_stat();
    for (const FilePair& pair : pairs_) {
      if (options_.style == PatchOptions::Style::kNameStatus) {
        TRY(write_name_status(pair));
      } else if (pair.changes_type()) {
        TRY(write_file({pair.path, pair.path, pair.before, {}}));
        TRY(write_file({pair.path, pair.path, {}, pair.after}));
      } else {
        TRY(write_file(pair));
      }
    }
    return {};
  }

 private:
  struct Contents {
    bool is_read = false;  // if not, they are too large
    std::string before;
    std::string after;

    bool are_text() const {
      return is_read && std::max(before.size(), after.size()) <= kLargestText &&
             !looks_binary(before) && !looks_binary(after);
    }
  };

  static void join_as_rename(FilePair& deleted, FilePair& added, int similarity) {
    added.old_path = deleted.path;
    added.before = std::exchange(deleted.before, {});
    added.similarity = similarity;
  }

  void drop_joined() {
    std::erase_if(pairs_,
                  [](const FilePair& pair) { return pair.before.absent() && pair.after.absent(); });
  }

  void find_exact_renames() {
    std::multimap<Digest, FilePair*> deleted;
    for (FilePair& pair : pairs_)
      if (pair.after.absent() && pair.before.size > 0) deleted.emplace(pair.before.digest, &pair);
    for (FilePair& pair : pairs_) {
      const auto match = deleted.lower_bound(pair.after.digest);
      if (!pair.before.absent() || match == deleted.end() ||
          !match->second->before.same_content(pair.after))
        continue;
      join_as_rename(*match->second, pair, 100);
      deleted.erase(match);
    }
    drop_joined();
  }

  Status find_edited_renames() {
    const auto is_comparable = [](const Node& node) {
      return node.is_file() && node.size > 0 && node.size <= kLargestEditedRename;
    };
    std::vector<FilePair*> deleted;
    std::vector<FilePair*> added;
    for (FilePair& pair : pairs_) {
      if (pair.after.absent() && is_comparable(pair.before)) deleted.push_back(&pair);
      if (pair.before.absent() && is_comparable(pair.after)) added.push_back(&pair);
    }
    if (deleted.empty() || added.empty() || deleted.size() * added.size() > kMaxRenamePairs)
      return {};

    const auto old_prints = TRY(fingerprints(deleted));
    const auto new_prints = TRY(fingerprints(added));
    std::multimap<int, std::pair<FilePair*, FilePair*>, std::greater<>> best_first;
    for (const auto& [from, old_print] : old_prints)
      for (const auto& [to, new_print] : new_prints)
        if (const int score = similarity(old_print, new_print); score >= kMinSimilarity)
          best_first.insert({std::min(score, 99), {from, to}});
    for (const auto& [score, match] : best_first)
      if (!match.first->before.absent() && match.second->before.absent())
        join_as_rename(*match.first, *match.second, score);
    drop_joined();
    return {};
  }

  Result<std::vector<std::pair<FilePair*, Fingerprint>>> fingerprints(
      const std::vector<FilePair*>& pairs) const {
    std::vector<std::pair<FilePair*, Fingerprint>> prints;
    for (FilePair* pair : pairs) {
      const Result<std::string> bytes =
          options_.read(pair->path, pair->after.absent() ? pair->before : pair->after);
      if (!bytes || looks_binary(*bytes)) continue;
      Fingerprint print = TRY(fingerprint_of(*bytes));
      prints.emplace_back(pair, std::move(print));
    }
    return prints;
  }

  Result<Contents> read(const FilePair& pair, bool needs_all) const {
    const uint64_t size = std::max(pair.before.size, pair.after.size);
    if (needs_all && size > kLargestBinary)
      return Error{EFBIG, "it is over 512 MiB, the limit of a binary patch"};
    if (!needs_all && size > kLargestText) return Contents();
    Contents contents{.is_read = true};
    if (has_bytes(pair.before)) contents.before = TRY(options_.read(pair.old_path, pair.before));
    if (has_bytes(pair.after)) contents.after = TRY(options_.read(pair.path, pair.after));
    return contents;
  }

  Status header(const std::string& line) const { return options_.write(PatchLine::kHeader, line); }

  Status write_name_status(const FilePair& pair) const {
    const std::string name = git_quoted(pair.path.str());
    if (pair.similarity > 0)
      return options_.write(PatchLine::kPlain, fmt::format("R{:03}\t{}\t{}", pair.similarity,
                                                           git_quoted(pair.old_path.str()), name));
    const char letter = pair.before.absent()  ? 'A'
                        : pair.after.absent() ? 'D'
                        : pair.changes_type() ? 'T'
                                              : 'M';
    return options_.write(PatchLine::kPlain, fmt::format("{}\t{}", letter, name));
  }

  Status write_file(const FilePair& pair) const {
    if (pair.before.same_content(pair.after)) return write_names_and_modes(pair);
    const Result<Contents> contents = read(pair, options_.binary);
    if (!contents) return options_.on_unreadable(pair.path, contents.error()), Status();
    TRY(write_names_and_modes(pair));
    if (contents->is_read) TRY(write_ids(pair, *contents));

    const auto name = [](const char* prefix, const RelPath& path, const Node& node) {
      return node.absent() ? "/dev/null" : git_quoted(prefix + path.str());
    };
    const std::string from = name("a/", pair.old_path, pair.before);
    const std::string to = name("b/", pair.path, pair.after);
    if (!contents->are_text() && !options_.binary)
      return options_.write(PatchLine::kPlain,
                            fmt::format("Binary files {} and {} differ", from, to));
    if (!contents->are_text())
      return write_lines(TRY(diff_binary(contents->before, contents->after)), false);

    const std::string hunks = TRY(diff_lines(contents->before, contents->after));
    if (hunks.empty()) return {};
    // The tab tells patch(1) where a name with a space ends.
    const auto ending = [](const std::string& text) {
      return text.find(' ') == text.npos ? "" : "\t";
    };
    TRY(header("--- " + from + ending(from)));
    TRY(header("+++ " + to + ending(to)));
    return write_lines(hunks, true);
  }

  Status write_names_and_modes(const FilePair& pair) const {
    TRY(header(fmt::format("diff --git {} {}", git_quoted("a/" + pair.old_path.str()),
                           git_quoted("b/" + pair.path.str()))));
    const std::string old_mode = git_mode(pair.before);
    const std::string new_mode = git_mode(pair.after);
    if (pair.before.absent()) return header("new file mode " + new_mode);
    if (pair.after.absent()) return header("deleted file mode " + old_mode);
    if (old_mode != new_mode) {
      TRY(header("old mode " + old_mode));
      TRY(header("new mode " + new_mode));
    }
    if (pair.similarity == 0) return {};
    TRY(header(fmt::format("similarity index {}%", pair.similarity)));
    TRY(header("rename from " + git_quoted(pair.old_path.str())));
    return header("rename to " + git_quoted(pair.path.str()));
  }

  // `git apply` takes a binary patch only with both ids in full.
  Status write_ids(const FilePair& pair, const Contents& contents) const {
    const size_t length = options_.binary && !contents.are_text() ? kIdLength : kShortIdLength;
    const std::string none(kIdLength, '0');
    const std::string from = pair.before.absent() ? none : TRY(blob_id(contents.before));
    const std::string to = pair.after.absent() ? none : TRY(blob_id(contents.after));
    const std::string mode = git_mode(pair.after);
    const bool keeps_mode =
        !pair.before.absent() && !pair.after.absent() && mode == git_mode(pair.before);
    return header(fmt::format("index {}..{}{}", from.substr(0, length), to.substr(0, length),
                              keeps_mode ? " " + mode : ""));
  }

  static PatchLine kind_of(std::string_view line) {
    return line.starts_with('+')   ? PatchLine::kAdded
           : line.starts_with('-') ? PatchLine::kDeleted
           : line.starts_with('@') ? PatchLine::kHunkHeader
                                   : PatchLine::kPlain;
  }

  static Status for_each_line(std::string_view text,
                              const std::function<Status(std::string_view)>& visit) {
    while (!text.empty()) {
      const std::string_view line = text.substr(0, text.find('\n'));
      TRY(visit(line));
      text.remove_prefix(std::min(text.size(), line.size() + 1));
    }
    return {};
  }

  Status write_lines(std::string_view text, bool are_hunks) const {
    return for_each_line(text, [&](std::string_view line) {
      return options_.write(are_hunks ? kind_of(line) : PatchLine::kPlain, line);
    });
  }

  struct StatRow {
    std::string name;
    std::string binary;  // in place of the counts
    size_t added = 0;
    size_t deleted = 0;
  };

  Result<StatRow> stat_row(const FilePair& pair) const {
    StatRow row{git_quoted(pair.path.str())};
    if (pair.similarity > 0) row.name = git_quoted(pair.old_path.str()) + " => " + row.name;
    if (pair.before.same_content(pair.after)) return row;
    const Result<Contents> contents = read(pair, false);
    if (!contents) options_.on_unreadable(pair.path, contents.error());
    if (!contents || !contents->are_text()) {
      row.binary = fmt::format("Bin {} -> {} bytes", pair.before.size, pair.after.size);
      return row;
    }
    const std::string hunks = TRY(diff_lines(contents->before, contents->after));
    TRY(for_each_line(hunks, [&](std::string_view line) {
      row.added += kind_of(line) == PatchLine::kAdded ? 1 : 0;
      row.deleted += kind_of(line) == PatchLine::kDeleted ? 1 : 0;
      return Status();
    }));
    return row;
  }

  Status write_stat() const {
    if (pairs_.empty()) return {};
    std::vector<StatRow> rows;
    StatRow total;
    size_t name_width = 0;
    size_t most_lines = 0;
    for (const FilePair& pair : pairs_) {
      const StatRow& row = rows.emplace_back(TRY(stat_row(pair)));
      name_width = std::max(name_width, row.name.size());
      most_lines = std::max(most_lines, row.added + row.deleted);
      total.added += row.added;
      total.deleted += row.deleted;
    }
    const auto bar = [&](size_t lines, char sign) {
      const size_t scale = std::max(most_lines, kLongestBar);
      return std::string((lines * kLongestBar + scale - 1) / scale, sign);
    };
    for (const StatRow& row : rows) {
      const size_t lines = row.added + row.deleted;
      const std::string counts =
          fmt::format("{:>{}}{}{}{}", lines, std::to_string(most_lines).size(),
                      lines > 0 ? " " : "", bar(row.added, '+'), bar(row.deleted, '-'));
      TRY(options_.write(PatchLine::kPlain, fmt::format(" {:<{}} | {}", row.name, name_width,
                                                        row.binary.empty() ? counts : row.binary)));
    }
    const auto counted = [](size_t count, const char* noun, const char* rest) {
      return fmt::format("{} {}{}{}", count, noun, count == 1 ? "" : "s", rest);
    };
    std::string summary = " " + counted(rows.size(), "file", " changed");
    if (total.added > 0) summary += ", " + counted(total.added, "insertion", "(+)");
    if (total.deleted > 0) summary += ", " + counted(total.deleted, "deletion", "(-)");
    return options_.write(PatchLine::kPlain, summary);
  }

  const PatchOptions& options_;
  std::vector<FilePair> pairs_;
};

}  // namespace

Status write_patch(std::vector<FileChange> changes, const PatchOptions& options) {
  return PatchWriter(options).run(std::move(changes));
}

}  // namespace hermitfs::history
