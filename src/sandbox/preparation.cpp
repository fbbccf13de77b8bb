// Sandbox::prepare(): finds, makes or seeds the workspace's folder, and records whose it is.

#include <fmt/format.h>

#include "base/atomic_file.h"
#include "base/codec.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "policy/verdict.h"
#include "remotesync/seed.h"
#include "sandbox/sandbox.h"
#include "sandbox/saved_work.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxExclusionsShown = 5;

// What a seed left on the host, kept in the state folder for `status` on later mounts.
struct SeedExclusions {
  static constexpr int kFormat = 1;
  static constexpr const char* kName = "/left-home";
  static constexpr size_t kLargest = 32 << 20;

  int format = 0;
  std::vector<LeftOut> paths;
  HERMITFS_FIELDS(format, paths)
};

}  // namespace

class Sandbox::Preparation {
 public:
  Preparation(Sandbox& sandbox, Link& link, uint64_t history_quota, ProgressSink& user)
      : sandbox_(sandbox), link_(link), history_quota_(history_quota), user_(user) {}

  Status run() {
    TRY(backend_.set_home(link_.welcome().home));
    TRY(find_root());
    if (!root_ && !origin_) TRY(check_root_can_be_made());
    if (record_.was_served() && (!root_ || root_->attr.id != record_.root_id))
      TRY(forget_old_root());
    if (!*settings_.attach_only) {
      if (const Status filled = fill_root(); !filled) return with_folder_advice(filled.error());
      TRY(send_agent_workspace());
    }
    return mark_served();
  }

 private:
  bool shares_machine() const { return settings_.backend->traits.shares_machine(); }

  void note_root_made() {
    made_root_ = true;
    if (settings_.backend->traits.owns == BackendTraits::Owns::kFolder) record_.owned = true;
  }

  // The link was opened before we took the lock, so another mount may have made the root since.
  Status find_root() {
    root_ = link_.welcome().root;
    if (!record_.was_served() && !record_.seeding) return {};  // no other mount got that far
    if (root_ && !(record_.was_served() && root_->attr.id != record_.root_id)) return {};
    Result<RootInfo> pinned = link_.pin(false);
    if (pinned.code() == ENOENT) return root_.reset(), Status();
    root_ = TRY(std::move(pinned));
    return {};
  }

  // Ahead of forget_old_root(), so that a mount which fails leaves the restore to the next one.
  Status check_root_can_be_made() const {
    if (*settings_.attach_only) return missing_root("its maker has not created it yet");
    if (!shares_machine() || !settings_.workspace->empty() || !record_.was_served()) return {};
    const NamedHistory own = TRY(history_of(record_));
    if (!own.is_restorable) return {};
    return missing_root("to restore it from its history, give --workspace " +
                        shell_word(own.workspace));
  }

  // The root is missing or is another folder now, so its cache and our ownership no longer apply.
  Status forget_old_root() {
    TRY(remove_tree(TRY(record_.cache_folder())));
    TRY(record_.cache_folder());
    record_.root_path.clear();
    record_.restored_from.clear();
    record_.restore_stage = SandboxRecord::RestoreStage::kNone;
    const NamedHistory own = TRY(history_of(record_));
    const bool names_own = origin_ && origin_->history.folder == own.folder;
    if (is_followed(own, settings_, origin_) && !TRY(holds_workspace(link_))) {
      sandbox_.notify_(
          fmt::format("the folder of {} is gone; making a new one", printable(record_.source)));
      origin_ = {own};
    } else if (*settings_.mode == Mode::kRemote && !names_own) {
      // A mirror's history goes on, since its workspace does.
      TRY(keep_history(record_, false)).announce(sandbox_.notify_);
    }
    if (!shares_machine()) return {};
    record_.owned = false;
    record_.seeded_from.clear();
    return forget_agent_folder_unless_ours();
  }

  // The agent folder may have been replaced too, and `recreate` must not delete its replacement.
  Status forget_agent_folder_unless_ours() {
    if (record_.agent_folder.empty() ||
        TRY(FolderProbe(backend_, record_, record_.agent_folder).folder_id()) ==
            record_.agent_folder_id)
      return {};
    record_.agent_folder.clear();
    record_.agent_folder_id = {};
    record_.agent_sent = false;
    return {};
  }

  Error missing_root(std::string_view advice) const {
    return {ENOENT, fmt::format("{} has no folder {}; {}", printable(record_.source),
                                printable(*settings_.remote_dir), advice)};
  }

  Error with_folder_advice(Error failure) const {
    const std::string advice = backend_.denied_folder_advice(link_.welcome().home);
    if (!root_ && (failure.code == EACCES || failure.code == EROFS) && !advice.empty())
      failure.message += ". " + advice;
    return failure;
  }

  Status fill_root() {
    // Without a root there is no half-done seed to resume, and a new one can be renamed into place.
    if (record_.seeding && !root_) {
      record_.seeding = false;
      record_.seeded_from.clear();
    }
    if (TRY(restore())) return {};
    if (record_.seeding) return resume_seed();
    if (*settings_.mode == Mode::kMirror || settings_.workspace->empty()) return make_empty_root();
    if (!record_.was_served() || record_.seeded_from.empty()) TRY(seed_unless_filled());
    if (record_.seeded_from != *settings_.workspace)
      sandbox_.notify_(fmt::format(
          "{} has a workspace already{}, so {} was not copied to it", printable(record_.source),
          record_.seeded_from.empty()
              ? ""
              : fmt::format(" (seeded from {})", printable(record_.seeded_from)),
          printable(*settings_.workspace)));
    return {};
  }

  Result<bool> restore() {
    using enum Restoration::Outcome;
    const Restoration::Outcome outcome =
        TRY(Restoration({link_, sandbox_.registry_, record_, settings_, sandbox_.notify_,
                         history_quota_, show_progress("Restoring")})
                .run(origin_));
    if (outcome == kRestored) {
      if (!root_) note_root_made();
      root_ = link_.welcome().root;
    }
    return outcome != kNotRestored;
  }

  // Null if nobody would see it, since its total costs a second walk of the workspace.
  std::function<void(const SeedProgress&)> show_progress(const char* label) {
    if (!user_.shows_progress()) return nullptr;
    return [this, label](const SeedProgress& now) {
      user_.progress({label, now.bytes, now.total_bytes});
    };
  }

  Status make_empty_root() {
    if (root_) return {};
    if (shares_machine() && settings_.workspace->empty())
      return missing_root("check the path, or give --workspace DIR to create it from that folder");
    root_ = TRY(link_.pin(true));
    note_root_made();
    return {};
  }

  Status seed_unless_filled() {
    Status published = seed_root(SeedOptions::Placement::kRename);
    if (published.code() != EBUSY) return published;
    record_.seeding = true;
    record_.seeded_from = *settings_.workspace;
    TRY(store_record());
    return resume_seed();
  }

  Status resume_seed() {
    if (*settings_.workspace != record_.seeded_from)
      return Error{EAGAIN,
                   fmt::format("the seed of {} is unfinished; finish it with --workspace {}, or "
                               "start over with {}",
                               printable(record_.source), printable(record_.seeded_from),
                               recreate_command(record_.source))};
    return seed_root(SeedOptions::Placement::kInPlace);
  }

  Status seed_root(SeedOptions::Placement placement) {
    const auto history = TRY(open_history(record_, history_quota_, sandbox_.notify_));
    SeedOptions options{
        .workspace = *settings_.workspace, .placement = placement, .history = history.get()};
    // On a shared machine, nothing is put beside a folder that was there before us.
    const bool with_agent = !settings_.agent_workspace->empty() && !(shares_machine() && root_);
    if (with_agent) TRY(add_agent_workspace(options));
    const SeedReport report = TRY(run_seed(std::move(options)));
    if (!root_ && report.seeded) note_root_made();
    root_ = link_.welcome().root;
    record_.seeding = false;
    if (!report.seeded) return {};
    record_.seeded_from = *settings_.workspace;
    if (with_agent) mark_agent_sent();
    return write_atomically(sandbox_.state_folder() + SeedExclusions::kName,
                            encode(SeedExclusions{SeedExclusions::kFormat, report.left_out}),
                            AtomicFile::kVolatile);
  }

  // Sends the agent workspace where the root needed no seed, by seeding from an empty folder.
  Status send_agent_workspace() {
    if (settings_.agent_workspace->empty() || record_.agent_sent) return {};
    if (shares_machine() && !record_.owned && !made_root_) {
      sandbox_.notify_(fmt::format("{} was not copied, since hermitfs did not make {}",
                                   printable(*settings_.agent_workspace),
                                   printable(record_.source)));
      return {};
    }
    SeedOptions options{.workspace = TRY(state_home("empty")),
                        .placement = SeedOptions::Placement::kInPlace};
    TRY(add_agent_workspace(options));
    TRY(run_seed(std::move(options)));
    mark_agent_sent();
    return {};
  }

  void mark_agent_sent() {
    record_.agent_sent = true;
    if (!shares_machine()) return;
    // The seed is published, so a failure here must not keep the root from being recorded as ours.
    if (const auto found = agent_probe().folder_id(); found && *found)
      record_.agent_folder_id = **found;
  }

  Status add_agent_workspace(SeedOptions& options) {
    options.agent_workspace = *settings_.agent_workspace;
    options.agent_folder = agent_folder();
    if (record_.agent_folder == options.agent_folder) return {};
    if (shares_machine()) TRY(check_absent(options.agent_folder));
    record_.agent_folder = options.agent_folder;
    return store_record();
  }

  std::string agent_folder() const { return backend_.agent_folder(link_.welcome().home); }

  // One connection serves the probes before and after the seed.
  FolderProbe& agent_probe() {
    if (!agent_probe_) agent_probe_.emplace(backend_, record_, agent_folder());
    return *agent_probe_;
  }

  // `recreate` deletes the agent folder with the root, so it must not be one that was there before.
  Status check_absent(const std::string& folder) {
    if (!TRY(agent_probe().folder_id())) return {};
    return Error{EEXIST, fmt::format("the agent workspace belongs in {}, which exists already; "
                                     "move that away, or choose another path for the workspace",
                                     printable(folder))};
  }

  Result<SeedReport> run_seed(SeedOptions options) {
    options.progress = show_progress("Seeding");
    SeedReport report = TRY(seed(link_, options));
    announce_left_out(report);
    return report;
  }

  void announce_left_out(const SeedReport& report) const {
    std::vector<LeftOut> allowable;
    size_t others = 0;
    for (const LeftOut& left : report.left_out) {
      if (!left.allow.empty())
        allowable.push_back(left);
      else if (++others <= kMaxExclusionsShown)
        sandbox_.notify_(left.text());
    }
    const size_t rest = report.left_out_count - std::min(others, kMaxExclusionsShown);
    if (allowable.empty()) {
      if (rest > 0) sandbox_.notify_(fmt::format("{} more paths stayed on the host", rest));
      return;
    }
    sandbox_.notify_(fmt::format(
        "left on the host: {}: {}; to send {}, add `{}` to .hermitignore and run: hermitfs push {}",
        name_some(allowable, rest), rest == 1 ? allowable.front().why : "each side keeps its own",
        rest == 1 ? "it" : "the first", allowable.front().allow, shell_word(sandbox_.mountpoint_)));
  }

  Status mark_served() {
    if (!root_) return missing_root("it vanished just now");
    if (*settings_.mode == Mode::kMirror) record_.seeded_from.clear();  // it may have been adopted
    record_.root_path = root_->path;
    record_.root_id = root_->attr.id;
    return store_record();
  }

  Status store_record() { return sandbox_.registry_.store(record_); }

  Sandbox& sandbox_;
  Link& link_;
  const uint64_t history_quota_;
  ProgressSink& user_;
  Backend& backend_ = *sandbox_.backend_;
  const Settings& settings_ = sandbox_.settings();
  SandboxRecord& record_ = sandbox_.record_;
  std::optional<RestoreOrigin> origin_ = sandbox_.origin_;
  std::optional<RootInfo> root_;
  bool made_root_ = false;
  std::optional<FolderProbe> agent_probe_;
};

Status Sandbox::prepare(Link& link, uint64_t history_quota, ProgressSink& user) {
  const SandboxLock lock = TRY(SandboxLock::take(record_.source, notify_));
  if (auto latest = TRY(registry_.find(record_.source)); latest && latest->id == record_.id)
    record_ = std::move(*latest);
  else
    return Error{ESTALE, printable(record_.source) + " was replaced just now; mount it again"};
  if (settings().backend->traits.shares_machine()) record_.options = options_to_record(settings());
  return Preparation(*this, link, history_quota, user).run();
}

std::vector<LeftOut> load_seed_exclusions(const std::string& state_folder) {
  const auto bytes = read_file(state_folder + SeedExclusions::kName, SeedExclusions::kLargest);
  auto stored = bytes ? decode<SeedExclusions>(*bytes) : bytes.error();
  if (!stored || stored->format != SeedExclusions::kFormat) return {};
  return std::move(stored->paths);
}

}  // namespace hermitfs
