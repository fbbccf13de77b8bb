#include "sandbox/preparation.h"

#include <fmt/format.h>

#include <filesystem>

#include "backends/folder_probe.h"
#include "base/text.h"
#include "base/xdg.h"
#include "remotesync/seed.h"
#include "sandbox/recorded_settings.h"
#include "sandbox/seed_exclusions.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr size_t kLeftOutShown = 20;

class Preparation {
 public:
  Preparation(Link& link, Backend& backend, const Settings& settings,
              const Reservation& reservation, const Sandbox::Progress& progress,
              const Notify& notify)
      : link_(link),
        backend_(backend),
        settings_(settings),
        reservation_(reservation),
        record_(reservation.record),
        progress_(progress),
        notify_(notify) {}

  Status run() {
    TRY(backend_.admit_home(link_.welcome().home));
    TRY(find_root());
    if (record_.was_served() && (!root_ || root_->attr.id != record_.root_id))
      TRY(forget_old_root());
    if (*settings_.attach_only) {
      if (!root_) return missing_root("its maker has not created it yet");
    } else {
      if (const Status filled = fill_root(); !filled) return with_folder_advice(filled.error());
      TRY(send_agent_workspace());
    }
    return mark_served();
  }

 private:
  bool on_ssh() const { return *settings_.backend == BackendKind::kSsh; }

  // The link was opened before the lock was ours, so a rival may have made the root since.
  Status find_root() {
    root_ = link_.welcome().root;
    if (!record_.was_served() && !record_.seeding) return {};  // a rival would have said so
    if (root_ && !(record_.was_served() && root_->attr.id != record_.root_id)) return {};
    Result<RootInfo> pinned = link_.pin(false);
    if (pinned.code() == ENOENT) return root_.reset(), Status();
    root_ = TRY(std::move(pinned));
    return {};
  }

  // Nothing that is known of one folder holds for its replacement, least of all that it is ours.
  Status forget_old_root() {
    TRY(remove_tree(TRY(record_.cache_folder())));
    TRY(record_.cache_folder());
    record_.root_path.clear();
    if (!on_ssh()) return {};
    record_.owned = false;
    record_.seeded_from.clear();
    ::unlink(TRY(record_.manifest_path()).c_str());
    return forget_agent_folder_unless_ours();
  }

  // It may have gone with the old root, and what is at its path now must not go with the new one.
  Status forget_agent_folder_unless_ours() {
    if (record_.agent_folder.empty() ||
        TRY(FolderProbe(backend_, record_, record_.agent_folder).look()) == record_.agent_folder_id)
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

  // OpenShell's default policy lets a sandbox write only to its own workspace and /tmp.
  Error with_folder_advice(Error failure) const {
    const std::string home = link_.welcome().home;
    if (*settings_.backend == BackendKind::kOpenShell && !root_ &&
        (failure.code == EACCES || failure.code == EROFS) &&
        !folder_contains(home, *settings_.remote_dir))
      failure.message += fmt::format(". The sandbox's own workspace is {}: leave out {} to use it",
                                     printable(home), settings_.remote_dir.origin);
    return failure;
  }

  Status fill_root() {
    // Where there is no root, no seed is half done, and one can appear whole by a rename.
    if (record_.seeding && !root_) {
      record_.seeding = false;
      record_.seeded_from.clear();
    }
    if (record_.seeding) return resume_seed();
    if (*settings_.mode == Mode::kMirror || settings_.workspace->empty()) return make_empty_root();
    if (!record_.was_served() || record_.seeded_from.empty()) TRY(seed_unless_filled());
    if (record_.seeded_from != *settings_.workspace)
      notify_(fmt::format("{} has a workspace already{}, so {} was not copied to it",
                          printable(record_.source),
                          record_.seeded_from.empty()
                              ? ""
                              : fmt::format(" (seeded from {})", printable(record_.seeded_from)),
                          printable(*settings_.workspace)));
    return {};
  }

  Status make_empty_root() {
    if (root_) return {};
    if (on_ssh() && settings_.workspace->empty())
      return missing_root("check the path, or give --workspace DIR to create it from that folder");
    root_ = TRY(link_.pin(true));
    if (on_ssh()) record_.owned = true;
    return {};
  }

  Status seed_unless_filled() {
    Status published = seed_root(SeedOptions::Placement::kRename);
    if (published.code() != EBUSY) return published;
    record_.seeding = true;
    record_.seeded_from = *settings_.workspace;
    TRY(reservation_.store());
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
    SeedOptions options{.workspace = *settings_.workspace,
                        .placement = placement,
                        .manifest_path = TRY(record_.manifest_path())};
    // Beside a folder that the host already had, nothing is ours to make.
    const bool with_agent = !settings_.agent_workspace->empty() && !(on_ssh() && root_);
    if (with_agent) TRY(add_agent_workspace(options));
    const SeedReport report = TRY(run_seed(std::move(options)));
    if (on_ssh() && !root_ && report.seeded) record_.owned = true;
    root_ = link_.welcome().root;
    record_.seeding = false;
    if (report.seeded) record_.seeded_from = *settings_.workspace;
    if (report.seeded && with_agent) mark_agent_sent();
    return report.seeded ? store_seed_exclusions(TRY(record_.state_folder()), report.left_out)
                         : Status();
  }

  // For a root that needed no seed: an empty folder is merged into it.
  Status send_agent_workspace() {
    if (settings_.agent_workspace->empty() || record_.agent_sent) return {};
    if (on_ssh() && !record_.owned) {
      notify_(fmt::format("{} was not copied, since hermitfs did not make {}",
                          printable(*settings_.agent_workspace), printable(record_.source)));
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
    if (!on_ssh()) return;
    // The seed is published, so a failure here must not keep the root from being recorded as ours.
    if (const auto found = agent_probe().look(); found && *found) record_.agent_folder_id = **found;
  }

  Status add_agent_workspace(SeedOptions& options) {
    options.agent_workspace = *settings_.agent_workspace;
    options.agent_folder = agent_folder();
    if (record_.agent_folder == options.agent_folder) return {};
    if (on_ssh()) TRY(check_absent(options.agent_folder));
    record_.agent_folder = options.agent_folder;
    return reservation_.store();
  }

  std::string agent_folder() const {
    if (*settings_.backend == BackendKind::kLocal) return "/agent";
    if (*settings_.backend == BackendKind::kOpenShell) return *settings_.openshell.agent_dir;
    auto folder = std::filesystem::path(link_.welcome().home) / *settings_.remote_dir;
    return folder.filename() == "workspace" ? folder.replace_filename("agent") : folder += ".agent";
  }

  // One connection serves the looks before and after the seed.
  FolderProbe& agent_probe() {
    if (!agent_probe_) agent_probe_.emplace(backend_, record_, agent_folder());
    return *agent_probe_;
  }

  // It will be deleted along with the root, so it must not be something that the host had.
  Status check_absent(const std::string& folder) {
    if (!TRY(agent_probe().look())) return {};
    return Error{EEXIST, fmt::format("the agent workspace belongs in {}, which exists already; "
                                     "move that away, or choose another path for the workspace",
                                     printable(folder))};
  }

  Result<SeedReport> run_seed(SeedOptions options) {
    if (progress_)
      options.progress = [this](const SeedProgress& now) { progress_(now.bytes, now.total_bytes); };
    SeedReport report = TRY(seed(link_, options));
    const size_t shown = std::min(report.left_out.size(), kLeftOutShown);
    for (size_t i = 0; i < shown; ++i) notify_(report.left_out[i].text());
    if (report.left_out_count > shown)
      notify_(fmt::format("{} more paths stayed on the host", report.left_out_count - shown));
    return report;
  }

  Status mark_served() {
    if (!root_) return missing_root("it vanished just now");
    record_.root_path = root_->path;
    record_.root_id = root_->attr.id;
    return reservation_.store();
  }

  Link& link_;
  Backend& backend_;
  const Settings& settings_;
  const Reservation& reservation_;
  SandboxRecord& record_;
  const Sandbox::Progress& progress_;
  const Notify& notify_;
  std::optional<RootInfo> root_;
  std::optional<FolderProbe> agent_probe_;
};

}  // namespace

Status prepare_root(Link& link, Backend& backend, const Settings& settings,
                    const Reservation& reservation, const Sandbox::Progress& progress,
                    const Notify& notify) {
  return Preparation(link, backend, settings, reservation, progress, notify).run();
}

}  // namespace hermitfs
