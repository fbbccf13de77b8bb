#include "backends/folder_probe.h"

namespace hermitfs {
namespace {

LinkOptions probe_options(Backend& backend, const SandboxRecord& record, const std::string& path) {
  LinkOptions options = backend.link_options(record, "probe");
  options.root = path;
  options.accept_new_root = true;
  return options;
}

}  // namespace

FolderProbe::FolderProbe(Backend& backend, const SandboxRecord& record, const std::string& path)
    : link_(probe_options(backend, record, path)) {}

Result<std::optional<FileId>> FolderProbe::look() {
  if (!opened_) {
    TRY(link_.open());
    opened_ = true;
    const std::optional<RootInfo> folder = link_.welcome().root;
    return folder ? std::optional(folder->attr.id) : std::nullopt;
  }
  const Result<RootInfo> folder = link_.pin(false);
  if (folder.code() == ENOENT) return std::optional<FileId>();
  if (!folder) return folder.error();
  return std::optional(folder->attr.id);
}

}  // namespace hermitfs
