#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "base/unique_fd.h"
#include "git/repository.h"
#include "wire/git_messages.h"

namespace hermitfs::git {

// The sandbox's refs, with whatever is malformed left out.
struct Tips {
  static Tips checked(const GitRefs& refs);

  // Empty if there is no such ref.
  Id id_of(const std::string& ref) const;
  Ids all_ids() const;
  // As git's file of that name holds them.
  std::string packed_refs() const;
  std::string head_file() const;
  bool operator==(const Tips&) const = default;

  std::string branch;             // the ref that HEAD names; empty if it is detached
  std::map<std::string, Id> ids;  // by ref, with "HEAD" unless it is unborn
};

// The host's private copy of a sandbox's repository. It holds what went up and what has come down,
// and nothing else: with the user's objects at hand, a pack that names one would get its content.
// It is a bare repository, so `git fetch` can read it after the sandbox is gone.
class Store {
 public:
  struct State {
    static constexpr int kFormat = 1;

    int format = kFormat;
    bool wanted = false;   // the sandbox is yet to get its repository
    bool built = false;    // hermitfs made the sandbox's repository
    bool history = false;  // with all earlier commits
    bool partial = false;  // without the contents of some files
    std::string workspace;
    std::string prefix;  // as in Workspace
    Ids sent;            // the first and the latest tips that went up, in the sandbox's ids
    Head followed;       // the host's HEAD, when the sandbox's last matched it
    HERMITFS_FIELDS(format, wanted, built, history, partial, workspace, prefix, sent, followed)
  };

  // The store of the sandbox with this state folder.
  static std::string path_in(const std::string& state_folder) { return state_folder + "/git"; }
  // Waits until nobody else has it open, in any process. A missing one is made, empty.
  static Result<Store> open(const std::string& path);
  // For reading, without a wait. A missing one reads as empty.
  static Result<Store> peek(const std::string& path);

  // Makes it a repository, unless it is one.
  Status initialize(const std::string& object_format) const;
  const Repository& repository() const { return repository_; }
  const std::string& path() const { return repository_.git_dir; }
  // An unnamed file on the same disk.
  Result<UniqueFd> temporary_file() const;

  // The sandbox of a subfolder has commits of its own, with only that folder in their trees. These
  // translate between them and the host's. An id with no counterpart stays as it is.
  const Id& to_host(const Id& id) const;
  const Id& to_sandbox(const Id& id) const;
  void pair(const Id& host, const Id& sandbox);
  void note_sent(const Id& tip);

  // Writes the members below, and the pairs.
  Status save();

  State state;
  Tips tips;             // as last kept; the store has all that they reach
  std::set<Id> shallow;  // commits whose parents it lacks

 private:
  explicit Store(const std::string& path)
      : repository_{.git_dir = path, .folder = path, .isolated = true} {}
  Status load();
  Result<std::string> read(const std::string& name) const;
  Status write(const std::string& name, const std::string& text);

  Repository repository_;
  UniqueFd lock_;
  std::string pairs_;  // lines of "HOST SANDBOX"; of two for one id, the later counts
  std::unordered_map<Id, Id> host_ids_;
  std::unordered_map<Id, Id> sandbox_ids_;
  std::map<std::string, std::string> on_disk_;  // by file name, to write only what changed
};

// The start of a repository's config. `partial` is for one that lacks some files' contents.
std::string base_config(const std::string& object_format, bool partial);

// The value of extensions.partialClone there. Git shows it when it is asked for such a file.
inline constexpr const char* kPromisorName = "left-on-the-host";

}  // namespace hermitfs::git
