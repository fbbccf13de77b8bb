#include "remotefs/package_plan.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "policy/rules.h"
#include "wire/file_messages.h"

namespace hermitfs {
namespace {

constexpr std::string_view kModulesFolder = "node_modules";
constexpr std::string_view kManifestName = "package.json";
constexpr std::array<std::string_view, 7> kUnloadedFolders = {
    kModulesFolder, "test", "tests", "doc", "docs", "example", "examples"};

// Loading a package pays for this much, and each further manifest that is read for some more.
constexpr int64_t kPlanCredit = 4 << 20;
constexpr int64_t kManifestCredit = 128 << 10;
constexpr int64_t kLargestPlanCredit = 8 << 20;
// Of a larger package, a program is likely to load only a part.
constexpr int64_t kPackageBytes = 512 << 10;
// Each file, folder and dependency costs this much besides its content.
constexpr int64_t kPlannedEntryCost = 512;
// The sandbox writes the manifests, so all that follows from them is bounded.
constexpr uint64_t kLargestManifest = 64 << 10;
constexpr size_t kMaxDependencies = 256;
constexpr size_t kMaxPackages = 2048;
constexpr int kMaxStepsForPackage = 8;

// The folder of the installed package that holds `path`.
std::optional<RelPath> package_of(const RelPath& path) {
  if (path.str().find(kModulesFolder) == std::string::npos) return std::nullopt;
  for (RelPath folder = path.parent(); !folder.is_root(); folder = folder.parent()) {
    const RelPath above = folder.parent();
    if ((above.name().starts_with('@') ? above.parent() : above).name() == kModulesFolder)
      return folder;
  }
  return std::nullopt;
}

bool is_script(std::string_view name) {
  return name.ends_with(".js") || name.ends_with(".cjs") || name.ends_with(".mjs") ||
         (name.ends_with(".json") && name != kManifestName);
}

std::vector<std::string> dependencies_in(const std::string& manifest) {
  const nlohmann::json parsed = nlohmann::json::parse(manifest, nullptr, false);
  const auto listed = parsed.find("dependencies");
  std::vector<std::string> names;
  if (listed == parsed.end() || !listed->is_object()) return names;
  for (auto each = listed->begin(); each != listed->end() && names.size() < kMaxDependencies;
       ++each)
    names.push_back(each.key());
  return names;
}

}  // namespace

bool PackagePlan::note_read(const RelPath& path) {
  const std::optional<RelPath> package = package_of(path);
  if (!package) return false;
  if (path.name() == kManifestName) {
    if (read_.size() == kMaxPackages) read_.clear();
    if (read_.insert(*package).second && has_work())
      credit_ = std::min(kLargestPlanCredit, credit_ + kManifestCredit);
    return false;
  }
  if (!is_script(path.name()) || !read_.contains(*package) || planned_.contains(*package))
    return false;
  credit_ = std::max(credit_, kPlanCredit);
  add(*package, false);
  return has_work();
}

bool PackagePlan::covers(const RelPath& path) const {
  const std::optional<RelPath> folder = has_work() ? package_of(path) : std::nullopt;
  return folder && std::ranges::count(packages_, *folder, &Package::folder) > 0;
}

void PackagePlan::clear() {
  planned_.clear();
  packages_.clear();
}

void PackagePlan::add(const RelPath& folder, bool is_dependency) {
  if (planned_.size() < kMaxPackages && planned_.insert(folder).second)
    packages_.push_back({.folder = folder, .is_dependency = is_dependency, .unvisited = {folder}});
}

const Attr* PackagePlan::Context::find(const RelPath& path, bool& pending) {
  if (const auto number = inodes.resolve(path)) return inodes.confirmed(*number);
  RelPath above = path.parent();
  while (!inodes.resolve(above)) above = above.parent();
  if (inodes.listing(above) != nullptr ||
      !is_worth_listing_ahead(inodes.current(*inodes.resolve(above))))
    return nullptr;
  pending = true;
  if (std::ranges::count(step.unlisted, above) == 0) step.unlisted.push_back(std::move(above));
  return nullptr;
}

// Packages that are added on the way are dealt with in the same step.
PackagePlan::Step PackagePlan::next(const InodeTable& inodes, BlockCache& blocks) {
  Context context{inodes, blocks};
  for (auto package = packages_.begin(); package != packages_.end() && credit_ > 0;) {
    if (!package->unresolved) read_manifest(*package, context);
    if (package->unresolved)
      std::erase_if(*package->unresolved, [&](const std::string& name) {
        return resolve(package->folder, name, context);
      });
    visit_folders(*package, context);
    const bool is_done =
        package->unresolved && package->unresolved->empty() && package->unvisited.empty();
    const bool gives_up = ++package->steps == kMaxStepsForPackage;
    package = is_done || gives_up ? packages_.erase(package) : std::next(package);
  }
  if (credit_ <= 0) packages_.clear();
  std::ranges::move(context.scripts, std::back_inserter(context.step.files));
  return std::move(context.step);
}

void PackagePlan::read_manifest(Package& package, Context& context) {
  const RelPath path = package.folder.child(kManifestName).value_or(package.folder);
  bool pending = false;
  const Attr* attr = context.find(path, pending);
  if (pending) return;
  std::string text;
  if (attr != nullptr && attr->is_file() && attr->size > 0 && attr->size <= kLargestManifest &&
      !context.blocks.read(attr->id, 0, attr->size, text)) {
    const bool is_new = !std::exchange(package.is_manifest_asked, true);
    if (is_new) {
      context.step.files.emplace_back(path, *attr);
      credit_ -= static_cast<int64_t>(attr->size);
    }
    if (is_new || context.blocks.is_in_flight(attr->id, 0)) {
      context.step.awaited = attr->id;
      return;
    }
  }
  package.unresolved = dependencies_in(text);
  credit_ -= kPlannedEntryCost * std::ssize(*package.unresolved);
  // Without dependencies there is nothing to foresee, and the Prefetcher's ranges do as well.
  if (!package.is_dependency && package.unresolved->empty()) package.unvisited.clear();
}

// As Node does: the nearest node_modules that has the name. False if that is not known yet.
bool PackagePlan::resolve(const RelPath& package, const std::string& name, Context& context) {
  for (RelPath at = package;; at = at.parent()) {
    const Result<RelPath> modules = at.child(kModulesFolder);
    const Result<RelPath> path = modules ? RelPath::parse(modules->str() + '/' + name) : modules;
    if (!path) return true;
    bool pending = false;
    if (const Attr* attr = context.find(*path, pending)) {
      // pnpm links each dependency into place.
      const auto folder = attr->is_symlink() ? link_destination(*path, attr->target) : *path;
      if (folder && package_of(folder->child(kManifestName).value_or({})) == folder)
        add(*folder, true);
      return true;
    }
    if (pending || at.is_root()) return !pending;
  }
}

void PackagePlan::visit_folders(Package& package, Context& context) {
  std::deque<RelPath> later;
  for (; !package.unvisited.empty() && credit_ > 0; package.unvisited.pop_front()) {
    const RelPath folder = package.unvisited.front();
    const InodeTable::Folder* listing = context.inodes.listing(folder);
    if (listing == nullptr) {
      bool pending = false;
      context.find(folder.child(kManifestName).value_or(folder), pending);
      if (pending) later.push_back(folder);
      continue;
    }
    for (const auto& [name, number] : listing->entries) {
      const Attr& attr = *context.inodes.confirmed(number);
      const bool is_wanted = attr.is_folder() ? !name.starts_with('.') &&
                                                    std::ranges::count(kUnloadedFolders, name) == 0
                                              : attr.is_file() && is_script(name);
      const uint64_t size = attr.is_file() ? attr.size : 0;
      if (!is_wanted || std::cmp_greater(size, kPackageBytes - package.bytes)) continue;
      Result<RelPath> path = folder.child(name);
      if (!path) continue;
      const int64_t cost = static_cast<int64_t>(size) + kPlannedEntryCost;
      package.bytes += cost;
      credit_ -= cost;
      if (attr.is_folder())
        package.unvisited.push_back(std::move(*path));
      else
        context.scripts.emplace_back(std::move(*path), attr);
    }
  }
  package.unvisited = std::move(later);
}

}  // namespace hermitfs
