// Bridge: making the sandbox's repository.

#include <fmt/format.h>

#include "base/text.h"
#include "git/bridge.h"
#include "git/excludes.h"
#include "git/kept_commits.h"
#include "tree/tree_walk.h"

namespace hermitfs::git {
namespace {

std::string quote_config_value(std::string_view value) {
  std::string quoted = "\"";
  for (const char c : value) {
    if (c == '"' || c == '\\' || c == '\n') quoted += '\\';
    quoted += c == '\n' ? 'n' : c;
  }
  return quoted + '"';
}

// "a", or "a and 2 more".
template <class Range>
std::string first_and_count(const Range& paths) {
  return printable(*paths.begin()) +
         (paths.size() == 1 ? "" : fmt::format(" and {} more", paths.size() - 1));
}

void name_limits(const Checkout& checkout, const Exclusions& excluded, ProgressSink& user) {
  if (!checkout.submodules.empty())
    user.notice(fmt::format(
        "git in the sandbox does not look into submodules ({}); their files cross like any "
        "others, so commit changes to them on the host",
        first_and_count(checkout.submodules)));
  if (!excluded.filtered().empty())
    user.notice(fmt::format(
        "git in the sandbox does not look at the files of Git LFS or git-crypt ({}); they cross "
        "like any others, so commit such files, new ones too, on the host",
        first_and_count(excluded.filtered())));
}

}  // namespace

Status Bridge::set_up(const GitRefs& found, ProgressSink& user) {
  const Store kept = TRY(Store::peek(Store::path_in(options_.state_folder)));
  const Store::State& state = kept.state;
  if (!found.exists && state.wanted && !kept.tips.ids.empty() && !(state.built && workspace_))
    return restore_own_repository(user);
  if (!workspace_) return {};
  // A remote sandbox has the files as they were at its seed, which a later HEAD would not match.
  if (!found.exists)
    return options_.mirror || options_.seeded || state.wanted ? build(user) : Status();

  built_ = state.built && state.workspace == workspace_->path && state.prefix == workspace_->prefix;
  if (!built_ || state.history || !TRY(rules()).wants_git_history()) return {};
  if (!state.prefix.empty()) {
    user.notice("a subfolder gets its history only in a new sandbox; run `hermitfs recreate`");
    return {};
  }
  Store store = TRY(open_store());
  return send_history(store);
}

Status Bridge::build(ProgressSink& user) {
  const std::string path = Store::path_in(options_.state_folder);
  const Store::State earlier = TRY(Store::peek(path)).state;
  // The store is ready after copy_for_restore(), or after a build that was cut off.
  const bool is_filled = earlier.built && earlier.wanted && earlier.prefix == workspace_->prefix;
  if (!is_filled) {
    // The sandbox may have lost an earlier repository, of which the store is all that is left.
    const std::string kept = TRY(keep_commits(options_.state_folder, options_.sandbox_id));
    if (!kept.empty())
      user.notice("the sandbox's repository is gone. " + explain_kept_commits(kept));
    TRY(remove_tree(path));
  }
  Store store = TRY(open_store());
  store.state.wanted = true;
  store.state.workspace = workspace_->path;
  store.state.prefix = workspace_->prefix;
  TRY(store.initialize(workspace_->object_format));
  TRY(store.save());

  const Exclusions excluded = TRY(exclusions());
  if (!is_filled) TRY(fill_from_host(store, excluded, user));
  const Id head = store.tips.id_of("HEAD");
  Checkout checkout = head.empty() ? Checkout() : TRY(plan_checkout(store, head, excluded));
  if (!is_filled) checkout.only_committed.clear();  // another path has the same content
  store.state.partial |= checkout.partial;
  // Saved first: after a crash, the repository must not be taken for the user's own.
  store.state.built = true;
  TRY(store.save());

  return publish(store, excluded, checkout, user);
}

// For one that owes nothing to the workspace's repository, and so does not follow it either.
Status Bridge::restore_own_repository(ProgressSink& user) {
  Store store = TRY(open_store());
  const Exclusions excluded = TRY(exclusions());
  const Id head = store.tips.id_of("HEAD");
  const Checkout checkout = head.empty() ? Checkout() : TRY(plan_checkout(store, head, excluded));
  return publish(store, excluded, checkout, user);
}

Status Bridge::publish(Store& store, const Exclusions& excluded, const Checkout& checkout,
                       ProgressSink& user) {
  const bool partial = store.state.partial;
  const std::string format =
      workspace_ && store.state.built
          ? workspace_->object_format
          : TRY(store.repository().line({"rev-parse", "--show-object-format"}));
  const Rules summarised = TRY(rules_->current());
  const std::string excludes = sandbox_excludes(summarised, options_.workspace);
  SandboxRepository repository(link_, store);
  const bool is_published =
      TRY(repository.publish(sandbox_config(format, partial), excludes, checkout, partial));
  store.state.built &= is_published;
  store.state.wanted = false;
  TRY(store.save());
  built_ = store.state.built && workspace_;
  if (!is_published) return {};
  name_limits(checkout, excluded, user);
  if (const Status written = repository.check_out(checkout.only_committed); !written)
    user.notice(fmt::format("git in the sandbox has {}, but cannot check it out: {}",
                            first_and_count(checkout.only_committed), written.error().message));
  TRY(link_.call(msg::Barrier{}));  // so that the mount shows .git from the start
  const Lock lock(mutex_);
  exists_ = true;
  tips_ = store.tips;
  return {};
}

Status Bridge::fill_from_host(Store& store, const Exclusions& excluded, ProgressSink& user) {
  const Repository& host = workspace_->repository;
  const Head head = TRY(host.head());
  store.state.followed = head;
  store.state.history = TRY(rules()).wants_git_history();
  store.tips.branch = head.branch;
  if (head.commit.empty()) return {};

  const auto pack = [&](Depth depth) {
    return pack_commits(store, host, head.commit, depth, {}, excluded);
  };
  Result<Shipment> shipment = pack(store.state.history ? Depth::kAll : Depth::kTipOnly);
  if (!shipment && shipment.code() != EINTR && std::exchange(store.state.history, false)) {
    user.notice("the sandbox gets no history: " + shipment.error().message);
    shipment = pack(Depth::kTipOnly);
  }
  if (!shipment) return shipment.error();
  store.tips.ids["HEAD"] = shipment->tip;
  if (!head.branch.empty()) store.tips.ids[head.branch] = shipment->tip;
  return {};
}

// The first commit's diff would need every file, so a partial repository does not show it.
std::string Bridge::sandbox_config(const std::string& object_format, bool partial) const {
  std::string config = base_config(object_format, partial) +
                       "[core]\n\tbare = false\n\tlogallrefupdates = true\n" +
                       (partial ? "[log]\n\tshowRoot = false\n" : "") + "[user]\n";
  const Repository host = workspace_ ? workspace_->repository : Repository{.folder = "/"};
  for (const char* key : {"name", "email"})
    if (const auto value = host.line({"config", fmt::format("user.{}", key)}))
      config += fmt::format("\t{} = {}\n", key, quote_config_value(*value));
  return config;
}

// For a sandbox that was made before .hermitignore asked for the history.
Status Bridge::send_history(Store& store) {
  const Repository& host = workspace_->repository;
  const Exclusions excluded = TRY(exclusions());
  for (const Id& commit : TRY(host.existing({store.shallow.begin(), store.shallow.end()}))) {
    SandboxRepository::Update update;
    update.shipment = TRY(pack_commits(store, host, commit, Depth::kAll, {}, excluded));
    if (update.shipment.shallow.contains(commit)) continue;
    update.deepened = {commit};
    TRY(SandboxRepository(link_, store).update(update));
    store.shallow.erase(commit);
  }
  store.state.history = true;
  return store.save();
}

}  // namespace hermitfs::git
