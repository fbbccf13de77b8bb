#include "backends/crabbox/cli.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <array>
#include <cstdio>
#include <filesystem>
#include <regex>

#include "base/crypto.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr std::array kOldestCrabbox{0, 77, 0};

// The digests are those of Formula/crabbox.rb in the makers' tap, github.com/openclaw/homebrew-tap,
// at commit 076b6d69800031149b313fe48020c19bc42bfdcf.
constexpr std::string_view kPinnedCrabbox = "0.84.0";
#ifdef __aarch64__
constexpr std::string_view kPinnedCrabboxCpu = "arm64";
constexpr std::string_view kPinnedCrabboxSha256 =
    "26a49799d0fd5100373ab163af5e55fba0a0b3df263b339104e272dbdad148f8";
#else
constexpr std::string_view kPinnedCrabboxCpu = "amd64";
constexpr std::string_view kPinnedCrabboxSha256 =
    "1f1ca73ad99bf0baa2abbd02edd8862a9ce7686d062402c3675fc7beed57fdbc";
#endif

constexpr size_t kMaxReleaseSize = 128 << 20;
constexpr int64_t kMaxUnpackedSize = 512 << 20;
constexpr int kMaxReleaseEntries = 1000;

Result<std::string> installed_crabbox_folder() { return TRY(state_home_path()) + "/tools/crabbox"; }

// A checkout beside ours, unless a stranger could have put it there.
std::optional<std::string> sibling_crabbox() {
  const Result<std::string> ours = own_path();
  if (!ours) return std::nullopt;
  const auto path = std::filesystem::path(*ours).parent_path().parent_path().parent_path() /
                    "crabbox" / "bin" / "crabbox";
  for (const auto& part : {path, path.parent_path(), path.parent_path().parent_path()})
    if (struct stat found{};
        ::lstat(part.c_str(), &found) != 0 || (found.st_uid != 0 && found.st_uid != ::geteuid()))
      return std::nullopt;
  return find_program(path);
}

Result<std::optional<std::string>> default_crabbox() {
  std::optional<std::string> own = sibling_crabbox();
  if (!own) own = find_program("crabbox");
  std::optional<std::string> installed = find_program(TRY(installed_crabbox_folder()) + "/crabbox");
  if (!installed) return own;
  return own && check_crabbox_version(*own) ? own : installed;
}

Error unreadable_release(archive* reader) {
  const char* why = archive_error_string(reader);
  return {EIO, "the download is no readable tar.gz: " + printable(why != nullptr ? why : "")};
}

Status unpack_release_file(archive* reader, archive_entry* entry,
                           const std::filesystem::path& path) {
  TRY(make_folders(path.parent_path()));
  const mode_t mode = (archive_entry_perm(entry) & S_IXUSR) != 0 ? 0700 : 0600;
  const UniqueFd file =
      TRY(own_fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode),
                 printable(path.native())));
  for (std::array<char, 65536> block;;) {
    const la_ssize_t size = archive_read_data(reader, block.data(), block.size());
    if (size <= 0) return size == 0 ? Status() : unreadable_release(reader);
    TRY(write_all(file.get(), {block.data(), static_cast<size_t>(size)}));
    TRY(InterruptScope::check());
  }
}

// Unpacks every file: Crabbox looks for its helpers beside itself. No link is ever made, so a name
// that passes RelPath stays inside `folder`.
Status unpack_release(const std::string& bytes, const std::filesystem::path& folder) {
  const std::unique_ptr<archive, int (*)(archive*)> reader(archive_read_new(), archive_read_free);
  archive_read_support_filter_gzip(reader.get());
  archive_read_support_format_tar(reader.get());
  if (archive_read_open_memory(reader.get(), bytes.data(), bytes.size()) != ARCHIVE_OK)
    return unreadable_release(reader.get());

  int64_t room = kMaxUnpackedSize;
  for (int count = 1;; ++count) {
    archive_entry* entry = nullptr;
    const int next = archive_read_next_header(reader.get(), &entry);
    if (next == ARCHIVE_EOF) return {};
    if (next != ARCHIVE_OK) return unreadable_release(reader.get());
    room -= archive_entry_size(entry);
    if (room < 0 || count > kMaxReleaseEntries)
      return Error{EFBIG, fmt::format("the download unpacks to over {} MiB or {} files",
                                      kMaxUnpackedSize >> 20, kMaxReleaseEntries)};
    if (archive_entry_filetype(entry) == AE_IFDIR) continue;

    const char* stored_name = archive_entry_pathname(entry);
    const std::string name = stored_name != nullptr ? stored_name : "";
    const Result<RelPath> path = RelPath::parse(name.starts_with("./") ? name.substr(2) : name);
    if (!path || archive_entry_filetype(entry) != AE_IFREG ||
        archive_entry_hardlink(entry) != nullptr)
      return Error{EPROTO, fmt::format("the download holds {}, which is no plain file inside it",
                                       printable(name))};
    TRY(unpack_release_file(reader.get(), entry, folder / path->str()));
  }
}

// Leaves an earlier installation, if there was one, at `staging`.
Status stage_and_publish(const std::string& bytes, const std::string& staging,
                         const std::string& folder) {
  TRY(make_private_folder(staging));
  TRY(unpack_release(bytes, staging));
  if (const auto version = check_crabbox_version(staging + "/crabbox"); !version)
    return version.error().within("the download holds no usable Crabbox");
  const UniqueFd staged =
      TRY(own_fd(::open(staging.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), printable(staging)));
  TRY(flush_filesystem(staged.get()));
  const unsigned flags = path_exists(folder) ? RENAME_EXCHANGE : 0;
  return check_call(::renameat2(AT_FDCWD, staging.c_str(), AT_FDCWD, folder.c_str(), flags),
                    printable(folder));
}

// Returns the program's path. Nothing is unpacked before its digest is checked. The folder appears,
// or replaces an earlier one, only once it is whole and on the disk and its program has run.
Result<std::string> install_crabbox(const InstallRequest& request) {
  const std::string url = request.url.value_or(fmt::format(
      "https://github.com/openclaw/crabbox/releases/download/v{0}/crabbox_{0}_linux_{1}.tar.gz",
      kPinnedCrabbox, kPinnedCrabboxCpu));
  const std::string expected =
      request.sha256 ? to_lower(*request.sha256) : std::string(kPinnedCrabboxSha256);
  const Result<std::string> bytes = https_get(url, kMaxReleaseSize, request.progress);
  if (!bytes) return bytes.error().within("cannot download " + printable(url));
  if (const std::string digest = sha256_hex(*bytes); digest != expected)
    return Error{EBADMSG, fmt::format("{} has the SHA-256 {}, not {}, so it was not installed",
                                      printable(url), digest, expected)};

  const std::string folder = TRY(installed_crabbox_folder());
  const std::string staging = folder + ".new";
  const std::string parent = TRY(state_home("tools"));
  const UniqueFd lock = TRY(open_locked(parent, O_RDONLY));
  TRY(remove_tree(staging));  // of an installation that was killed
  const Status published = stage_and_publish(*bytes, staging, folder);
  const Status cleaned = remove_tree(staging);
  TRY(published ? cleaned : published);
  return folder + "/crabbox";
}

}  // namespace

Result<std::string> find_crabbox(const std::string& binary) {
  const std::optional<std::string> found =
      binary.empty() ? TRY(default_crabbox()) : find_program(binary);
  if (found) return *found;
  return Error{ENOENT, fmt::format("cannot find the program {}; {}",
                                   binary.empty() ? "crabbox" : printable(binary),
                                   crabbox_upgrade_advice(binary))};
}

Result<std::string> check_crabbox_version(const std::string& program) {
  const std::string version = TRY(program_version(program));
  // A build from a checkout has no number, and is taken to be new.
  std::smatch parts;
  if (std::regex_search(version, parts, std::regex(R"((\d{1,9})\.(\d{1,9})\.(\d{1,9}))")) &&
      std::array{std::stoi(parts[1]), std::stoi(parts[2]), std::stoi(parts[3])} < kOldestCrabbox)
    return Error{ENOTSUP, fmt::format("{} is version {}, and hermitfs needs {} or later",
                                      printable(program), version, fmt::join(kOldestCrabbox, "."))};
  return version;
}

std::string crabbox_upgrade_advice(const std::string& binary) {
  return fmt::format("get Crabbox {} or later, or let `hermitfs doctor --fix` install it{}",
                     fmt::join(kOldestCrabbox, "."),
                     binary.empty() ? "" : " and name that one with --binary");
}

Result<std::string> ensure_crabbox(const std::string& binary, const InstallRequest& request) {
  const Result<std::string> found = find_crabbox(binary);
  const Result<std::string> version = found ? check_crabbox_version(*found) : found;
  if (version) return fmt::format("{} is version {}; nothing to do", printable(*found), *version);
  // An installed copy would not be used in place of a program that the user named.
  if (!binary.empty() && !found) return found;
  if (!binary.empty())
    return Error{version.code(), version.error().message + "; " + crabbox_upgrade_advice(binary)};
  const std::string program = TRY(install_crabbox(request));
  return fmt::format("installed Crabbox {} as {}", TRY(check_crabbox_version(program)),
                     printable(program));
}

}  // namespace hermitfs
