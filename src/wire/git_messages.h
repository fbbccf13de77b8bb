#pragma once

// The sandbox's git repository: the agent's service, and the daemon's requests for it.
//
// The host sends files into a stage, and then either publishes the stage as the repository or runs
// a script on it. The agent has one stage at a time, which ends with the connection.

#include <string>
#include <string_view>
#include <vector>

#include "base/rel_path.h"
#include "wire/protocol.h"

namespace hermitfs {

inline constexpr Method kGitMethods = 0x800;

struct GitRef {
  std::string name;  // "HEAD", "refs/heads/main"
  std::string id;    // in hexadecimal
  HERMITFS_FIELDS(name, id)
  bool operator==(const GitRef&) const = default;

  // From "ID NAME", as git lists refs.
  static GitRef parse(std::string_view line) {
    const size_t space = line.find(' ');
    return {std::string(line.substr(space + 1)), std::string(line.substr(0, space))};
  }
  // Whether the host keeps a copy of the sandbox's ref of this name, beside HEAD.
  static bool is_kept(std::string_view name) {
    return name.starts_with("refs/heads/") || name.starts_with("refs/tags/") ||
           name == "refs/stash";
  }
};

struct GitRefs {
  bool exists = false;       // the root has an entry named .git
  std::string branch;        // the ref that HEAD names; empty if it is detached
  std::vector<GitRef> refs;  // branches, tags, the stash, and HEAD unless it is unborn
  HERMITFS_FIELDS(exists, branch, refs)
  bool operator==(const GitRefs&) const = default;
};

namespace msg {

// The agent reads git's files itself, so this works where git is not installed.
struct ReadGitRefs : Request<kGitMethods + 1, Delivery::kRepeatable, GitRefs> {
  bool watch = false;  // GitRefsChanged follows, for the rest of this connection
  HERMITFS_FIELDS(watch)
};

// It comes before the end of the command that moved a ref, and otherwise within seconds.
struct GitRefsChanged {
  static constexpr Method kMethod = kGitMethods + 2;
  GitRefs refs;
  HERMITFS_FIELDS(refs)
};

struct BeginGitStage : ConnectionRequest<kGitMethods + 3> {
  bool for_publishing = false;
  HERMITFS_FIELDS(for_publishing)
};

// Appends to a file of the stage, which is made with its parents if it is missing.
struct WriteGitFile : ConnectionRequest<kGitMethods + 4> {
  RelPath path;
  std::string data;
  HERMITFS_FIELDS(path, data)
};

// The next two fail if any request for this stage did, so they need not wait for those replies.

// Renames the stage to .git. The reply is false if there is one already.
struct PublishGitStage : ConnectionRequest<kGitMethods + 5, bool> {};

struct GitScriptResult {
  int status = 0;
  std::string errors;        // the start of stderr
  uint64_t output_size = 0;  // of stdout
  std::string output;        // its first piece. If that is all of it, the stage has ended.
  HERMITFS_FIELDS(status, errors, output_size, output)
};

// Runs `sh -ec SCRIPT` in the root, with the stage's path in $stage.
struct RunGitScript : ConnectionRequest<kGitMethods + 6, GitScriptResult> {
  std::string script;
  std::vector<std::string> arguments;
  HERMITFS_FIELDS(script, arguments)
};

// The piece of that script's stdout at `offset`. The last piece ends the stage.
struct ReadGitOutput : ConnectionRequest<kGitMethods + 7, std::string> {
  uint64_t offset = 0;
  HERMITFS_FIELDS(offset)
};

}  // namespace msg

// What git-remote-hermitfs asks of the daemon. `git_dir` is the absolute path of the calling git's
// repository, and ids are that repository's.
namespace ctl {

// Returns once the host's copy of the sandbox's commits is up to date.
struct KeepCommits {
  static constexpr std::string_view kName = "git-keep";
  using Reply = Done;
};

struct ListGitRefs {
  static constexpr std::string_view kName = "git-list";
  using Reply = GitRefs;
  std::string git_dir;  // empty outside a repository
  bool for_push = false;
  HERMITFS_FIELDS(git_dir, for_push)
};

// Copies the objects that `refs` need into the repository.
struct FetchGitRefs {
  static constexpr std::string_view kName = "git-fetch";
  using Reply = Done;
  std::string git_dir;
  std::vector<GitRef> refs;
  HERMITFS_FIELDS(git_dir, refs)
};

struct PushGitRef {
  static constexpr std::string_view kName = "git-push";
  using Reply = Done;
  std::string git_dir;
  std::string source;  // a revision; empty to delete the ref
  GitRef listed;       // the sandbox's ref as git last saw it, with an empty id for a new one
  HERMITFS_FIELDS(git_dir, source, listed)
};

}  // namespace ctl
}  // namespace hermitfs
