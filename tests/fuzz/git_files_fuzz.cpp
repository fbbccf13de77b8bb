// The input is tried as a config, and as each of the files that point git elsewhere.

#include <cstdint>
#include <cstdlib>

#include "base/text.h"
#include "policy/git_checks.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hermitfs;
  const std::string text(reinterpret_cast<const char*>(data), size);
  for (const char* path :
       {".git/modules/a/config", "a/.git", ".git/worktrees/a/commondir", ".git/worktrees/a/gitdir",
        ".git/objects/info/alternates", ".hg/hgrc", ".hg/sharedpath", ".jj/repo/config.toml"}) {
    const auto check = [&](const std::string& content) {
      return check_git_file(*RelPath::parse(path), content, {"/sandbox", "/mnt/box"},
                            [](const RelPath&) { return true; });
    };
    const auto checked = check(text);
    if (const auto* refusal = std::get_if<GitRefusal>(&checked)) {
      if (printable(refusal->why) != refusal->why) std::abort();
      continue;
    }
    // What is shown, if the host stores it again, is shown as it is.
    const std::string& served = std::get<ServedConfig>(checked).text;
    const auto again = check(served);
    const auto* shown = std::get_if<ServedConfig>(&again);
    if (shown == nullptr || shown->text != served || !shown->hidden.empty()) std::abort();
    std::ignore = restore_git_settings(served);
  }
  return 0;
}
