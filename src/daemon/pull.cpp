#include "daemon/pull.h"

#include <fmt/format.h>

#include <filesystem>
#include <map>

#include "base/text.h"
#include "base/xdg.h"
#include "remotesync/sync_peer.h"
#include "sync/engine.h"

namespace hermitfs {
namespace {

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

// A dry run makes no destination. It looks at an empty folder of its own in place of one.
Result<std::shared_ptr<PinnedTree>> pin_destination(const PullOptions& options) {
  const std::string& path = options.destination;
  if (const auto existing = PinnedTree::pin(path); existing.code() != ENOENT) return existing;
  if (options.dry_run) {
    const std::string stand_in = options.state_folder + "/empty";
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

Result<Pulled> pull(Link& link, const PullOptions& options, const SyncProgress& progress) {
  TRY(check_destination(options.destination));
  SyncPeer peer(link, options.sandbox_id, options.destination);
  const Permit open_channel = link.hold();
  TRY(peer.check_apart());
  const std::shared_ptr<PinnedTree> destination = TRY(pin_destination(options));

  const std::unique_ptr<sync::Engine> engine = TRY(sync::Engine::open(
      {.host = destination,
       .state_folder = options.state_folder + '/' + Digest::of(destination->root_path()).hex(),
       .root_is_home = link.welcome().root_is_home(),
       .one_way = true},
      peer));

  ChangeList list;
  engine->on_pull([&](const sync::Change& change) { list_change(list, change); });
  if (options.dry_run) {
    TRY(engine->preview(options.accept_deletes));
  } else {
    TRY(engine->settle({.accept_deletes = options.accept_deletes, .meter = progress}));
    TRY(engine->finish());
  }

  auto [settled, notices] = engine->problems().take_news();
  Pulled pulled{{settled, std::move(notices)}};
  for (const auto& [path, verb] : list)
    pulled.changes += fmt::format("{} {}\n", verb, printable(path.str()));
  return pulled;
}

}  // namespace hermitfs
