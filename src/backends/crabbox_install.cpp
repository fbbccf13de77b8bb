#include "backends/crabbox_install.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <fmt/core.h>

#include <array>
#include <cstdio>
#include <filesystem>

#include "backends/crabbox_program.h"
#include "base/crypto.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "sandbox/locks.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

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

constexpr size_t kLargestRelease = 128 << 20;
constexpr int64_t kLargestUnpackedRelease = 512 << 20;
constexpr int kMostReleaseEntries = 1000;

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

// All of it, since Crabbox looks for its helpers beside itself. No link is ever made, so a name
// that passes RelPath stays inside `folder`.
Status unpack_release(const std::string& bytes, const std::filesystem::path& folder) {
  const std::unique_ptr<archive, int (*)(archive*)> reader(archive_read_new(), archive_read_free);
  archive_read_support_filter_gzip(reader.get());
  archive_read_support_format_tar(reader.get());
  if (archive_read_open_memory(reader.get(), bytes.data(), bytes.size()) != ARCHIVE_OK)
    return unreadable_release(reader.get());

  int64_t room = kLargestUnpackedRelease;
  for (int count = 1;; ++count) {
    archive_entry* entry = nullptr;
    const int next = archive_read_next_header(reader.get(), &entry);
    if (next == ARCHIVE_EOF) return {};
    if (next != ARCHIVE_OK) return unreadable_release(reader.get());
    room -= archive_entry_size(entry);
    if (room < 0 || count > kMostReleaseEntries)
      return Error{EFBIG, fmt::format("the download unpacks to over {} MiB or {} files",
                                      kLargestUnpackedRelease >> 20, kMostReleaseEntries)};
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
  const unsigned flags = ::access(folder.c_str(), F_OK) == 0 ? RENAME_EXCHANGE : 0;
  return check_call(::renameat2(AT_FDCWD, staging.c_str(), AT_FDCWD, folder.c_str(), flags),
                    printable(folder));
}

}  // namespace

CrabboxRelease pinned_crabbox_release() {
  return {fmt::format("https://github.com/openclaw/crabbox/releases/download/v{0}/"
                      "crabbox_{0}_linux_{1}.tar.gz",
                      kPinnedCrabbox, kPinnedCrabboxCpu),
          std::string(kPinnedCrabboxSha256)};
}

Result<std::string> install_crabbox(const CrabboxRelease& release,
                                    const DownloadProgress& progress) {
  const std::string url = printable(release.url);
  const Result<std::string> bytes = https_get(release.url, kLargestRelease, progress);
  if (!bytes) return bytes.error().within("cannot download " + url);
  if (const std::string digest = sha256_hex(*bytes); digest != release.sha256)
    return Error{EBADMSG, fmt::format("{} has the SHA-256 {}, not {}, so it was not installed", url,
                                      digest, release.sha256)};

  const std::string folder = TRY(installed_crabbox_folder());
  const std::string staging = folder + ".new";
  const SandboxLock lock = TRY(SandboxLock::take(folder, [](const std::string&) {}));
  TRY(remove_tree(staging));  // of an installation that was killed
  const Status published = stage_and_publish(*bytes, staging, folder);
  const Status cleaned = remove_tree(staging);
  TRY(published ? cleaned : published);
  return folder + "/crabbox";
}

}  // namespace hermitfs
