#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tree/tree.h"

namespace hermitfs {

struct GitGuardOptions {
  std::string root_path;    // in the sandbox, after realpath
  std::string mountpoint;   // on the host, after realpath
  bool executable = false;  // mounted with -o exec, so that git could run hooks
};

struct GitRefusal {
  RelPath path;
  std::string key;  // of the config, as `git config` spells it; empty if no key is to blame
  std::string why;  // a sentence, which names the key; both are printable
};

// The sandbox's workspace, made safe for the host's git: inside git metadata, the files that could
// make git run a program or leave the mount are served only as checked snapshots.
class GitGuard : public Tree {
 public:
  // `inner` must outlive it.
  static std::unique_ptr<GitGuard> create(Tree& inner, GitGuardOptions options);

  // True for the names that it may treat specially. The kernel must open such a file by that very
  // name, even if it is a hard link of another.
  static bool checks_name(std::string_view name);

  // What is being withheld from git, as far as it has been looked at; by path, and at most 100.
  virtual std::vector<GitRefusal> refusals() const = 0;
};

}  // namespace hermitfs
