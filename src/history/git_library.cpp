// libgit2 is loaded on first use. Linked in, it would bring a dozen libraries and some 6 ms to the
// start of every `exec`.

#include "history/git_library.h"

#include <git2.h>
#include <git2/sys/hashsig.h>

#include "base/shared_library.h"
#include "base/text.h"

namespace hermitfs::history {
namespace {

struct GitLibrary {
  SharedLibrary library{"libgit2.so." LIBGIT2_SOVERSION};
  LIBRARY_FUNCTION(library, git_libgit2_init);
  LIBRARY_FUNCTION(library, git_error_last);
  LIBRARY_FUNCTION(library, git_odb_hash);
  LIBRARY_FUNCTION(library, git_patch_from_buffers);
  LIBRARY_FUNCTION(library, git_patch_to_buf);
  LIBRARY_FUNCTION(library, git_patch_free);
  LIBRARY_FUNCTION(library, git_buf_dispose);
  LIBRARY_FUNCTION(library, git_merge_file);
  LIBRARY_FUNCTION(library, git_merge_file_result_free);
  LIBRARY_FUNCTION(library, git_hashsig_create);
  LIBRARY_FUNCTION(library, git_hashsig_compare);
  LIBRARY_FUNCTION(library, git_hashsig_free);
  const bool is_ready = library.is_whole() && git_libgit2_init() > 0;

  Status check(int returned) const {
    if (returned >= 0) return {};
    const git_error* error = git_error_last();
    return Error{EIO, "libgit2: " + printable(error != nullptr ? error->message : "failed")};
  }
};

Result<const GitLibrary*> load_git() {
  static const GitLibrary kGit;
  if (kGit.is_ready) return &kGit;
  return Error{ENOENT, "libgit2.so." LIBGIT2_SOVERSION
                       " cannot be loaded; install the libgit2-" LIBGIT2_SOVERSION " package"};
}

// libgit2 takes a null buffer for a missing file.
const char* data_of(std::string_view bytes) { return bytes.empty() ? "" : bytes.data(); }

// The patch from the line that starts with `marker` on. Its header names no real path or mode.
Result<std::string> patch_body(std::string_view before, std::string_view after, uint32_t flags,
                               const std::string& marker) {
  const GitLibrary* git = TRY(load_git());
  const git_diff_options options{
      .version = GIT_DIFF_OPTIONS_VERSION, .flags = flags, .context_lines = 3};
  git_patch* made = nullptr;
  TRY(git->check(git->git_patch_from_buffers(&made, data_of(before), before.size(), "file",
                                             data_of(after), after.size(), "file", &options)));
  const std::shared_ptr<git_patch> patch(made, git->git_patch_free);
  git_buf buffer{};
  const std::shared_ptr<git_buf> owner(&buffer, git->git_buf_dispose);
  TRY(git->check(git->git_patch_to_buf(&buffer, patch.get())));
  const std::string_view text(buffer.ptr, buffer.size);
  const size_t start = text.find('\n' + marker);
  return start == text.npos ? std::string() : std::string(text.substr(start + 1));
}

}  // namespace

bool looks_binary(std::string_view bytes) {
  constexpr size_t kBytesLookedAt = 8000;
  return bytes.substr(0, kBytesLookedAt).find('\0') != bytes.npos;
}

Result<std::string> blob_id(std::string_view bytes) {
  const GitLibrary* git = TRY(load_git());
  git_oid id{};
  TRY(git->check(git->git_odb_hash(&id, data_of(bytes), bytes.size(), GIT_OBJECT_BLOB)));
  return to_hex({reinterpret_cast<const char*>(id.id), sizeof id.id});
}

Result<std::string> diff_lines(std::string_view before, std::string_view after) {
  return patch_body(before, after, GIT_DIFF_FORCE_TEXT | GIT_DIFF_INDENT_HEURISTIC, "@@ ");
}

Result<std::string> diff_binary(std::string_view before, std::string_view after) {
  return patch_body(before, after, GIT_DIFF_FORCE_BINARY | GIT_DIFF_SHOW_BINARY,
                    "GIT binary patch");
}

Result<std::optional<std::string>> merge_lines(std::string_view base, std::string_view ours,
                                               std::string_view theirs) {
  if (looks_binary(base) || looks_binary(ours) || looks_binary(theirs)) return std::nullopt;
  const GitLibrary* git = TRY(load_git());
  const auto input = [](std::string_view bytes) {
    return git_merge_file_input{GIT_MERGE_FILE_INPUT_VERSION, data_of(bytes), bytes.size()};
  };
  const git_merge_file_input inputs[] = {input(base), input(ours), input(theirs)};
  git_merge_file_result result{};
  const std::shared_ptr<git_merge_file_result> owner(&result, git->git_merge_file_result_free);
  TRY(git->check(git->git_merge_file(&result, &inputs[0], &inputs[1], &inputs[2], nullptr)));
  if (result.automergeable == 0) return std::nullopt;
  return std::string(std::string_view(result.ptr, result.len));
}

Result<Fingerprint> fingerprint_of(std::string_view bytes) {
  const GitLibrary* git = TRY(load_git());
  git_hashsig* made = nullptr;
  TRY(git->check(
      git->git_hashsig_create(&made, data_of(bytes), bytes.size(), GIT_HASHSIG_ALLOW_SMALL_FILES)));
  return Fingerprint(made, git->git_hashsig_free);
}

int similarity(const Fingerprint& a, const Fingerprint& b) {
  return (*load_git())->git_hashsig_compare(a.get(), b.get());
}

}  // namespace hermitfs::history
