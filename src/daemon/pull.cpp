// `hermitfs pull`: a one-way sync from the sandbox into a folder on the host.

#include <fmt/format.h>

#include <filesystem>
#include <map>

#include "base/text.h"
#include "base/xdg.h"
#include "daemon/mount_mode.h"
#include "daemon/sync_progress.h"
#include "remotesync/sync_peer.h"

namespace hermitfs {
namespace {

// Well within what the control socket carries.
constexpr size_t kMaxChangeListSize = 48 << 20;

// The changes, by the path that each makes or removes.
using ChangeList = std::map<RelPath, const char*>;

void list_change(ChangeList& list, const sync::Change& change) {
  if (change.aside)
    list[*change.aside] = "conflict";
  else
    list[change.path] = change.source.absent()     ? "delete"
                        : change.expected.absent() ? "add"
                                                   : "update";
}

// A dry run makes no destination. An empty folder in the state folder stands in for it.
Result<std::shared_ptr<PinnedTree>> pin_destination(const ctl::Pull& request,
                                                    const std::string& pulls_folder) {
  const std::string& path = request.destination;
  if (const auto existing = PinnedTree::pin(path); existing.code() != ENOENT) return existing;
  if (request.dry_run) {
    const std::string stand_in = pulls_folder + "/empty";
    TRY(make_private_folder(stand_in));
    return PinnedTree::pin(stand_in);
  }
  TRY(check_call(::mkdir(path.c_str(), 0755), printable(path)));
  return PinnedTree::pin(path);
}

Status check_destination(const std::string& path) {
  std::error_code unknown;
  const std::string home = std::filesystem::weakly_canonical(TRY(home_folder()), unknown);
  if (folder_contains(path, home))
    return Error{EINVAL, printable(path) +
                             " is or holds the home folder, which a sandbox must not write to; "
                             "choose a project's folder"};
  for (const std::string& own : {TRY(state_home_path()), TRY(cache_home_path())}) {
    const std::string real = std::filesystem::weakly_canonical(own, unknown);
    if (folder_contains(path, real) || folder_contains(real, path))
      return Error{EINVAL, fmt::format("{} overlaps hermitfs's own folder {}; choose another",
                                       printable(path), printable(own))};
  }
  return {};
}

}  // namespace

Result<ctl::SyncResult> pull_workspace(Link& link, const Sandbox& sandbox, const ctl::Pull& request,
                                       ProgressSink& caller) {
  // It has a baseline for each destination.
  const std::string pulls_folder = sandbox.state_folder() + "/pulls";
  TRY(check_destination(request.destination));
  SyncPeer peer(link, sandbox.id(), request.destination);
  const Permit open_channel = link.hold();
  TRY(peer.check_apart());
  const std::shared_ptr<PinnedTree> destination = TRY(pin_destination(request, pulls_folder));

  const std::unique_ptr<sync::Engine> engine = TRY(sync::Engine::open(
      {.host = destination,
       .state_folder = pulls_folder + '/' + Digest::of(destination->root_path()).hex(),
       .one_way = true},
      peer));

  ChangeList list;
  engine->on_pull([&](const sync::Change& change) { list_change(list, change); });
  if (request.dry_run) {
    TRY(engine->preview(request.accept_deletes));
  } else {
    TRY(engine->run_barrier(
        {.accept_deletes = request.accept_deletes, .progress = show_sync_progress(caller)}));
    TRY(engine->finish());
  }

  ctl::SyncResult result = show_notices(engine->problems().take_notices(), caller);
  for (const auto& [path, verb] : list)
    result.output += fmt::format("{} {}\n", verb, printable(path.str()));
  if (result.output.size() > kMaxChangeListSize) {
    result.output.resize(result.output.rfind('\n', kMaxChangeListSize) + 1);
    caller.notice("the list of changes is too long, and was cut short");
  }
  return result;
}

}  // namespace hermitfs
